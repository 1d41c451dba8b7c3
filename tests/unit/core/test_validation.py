from evolink_flows.core.validation import IssueCollector, ValidationIssue


def test_single_issue_has_its_full_location():
    assert not IssueCollector()
    issues = IssueCollector([ValidationIssue("Fix it.", 3, "a", "size")])
    assert str(issues.build_error("rows.csv")) == "rows.csv: line 3, id 'a', column 'size': Fix it."


def test_equal_issues_are_grouped_across_merged_collectors():
    issues = IssueCollector(ValidationIssue("No model.", line, column="model") for line in range(1002, 2002))
    other = IssueCollector(ValidationIssue("No model.", line, column="model") for line in range(2, 1002))
    other.add(ValidationIssue("No model.", 7, column="size"))
    issues.merge(other)
    assert str(issues.build_error("rows.csv")).split("\n  ") == [
        "rows.csv has 2 problems:",
        "2,000 rows (lines 2, 3, 4, 5, 6, …), column 'model': No model.",
        "line 7, column 'size': No model.",
    ]


def test_distinct_issues_are_bounded_and_do_not_hide_other_columns():
    issues = IssueCollector(ValidationIssue(f"Not {line}.", line, column="n") for line in range(1, 5001))
    issues.add(ValidationIssue("No model.", 6000, column="model"))
    message = str(issues.build_error("rows.csv"))
    assert (len(issues), len(list(issues))) == (5001, 11)
    assert message.endswith("line 6000, column 'model': No model.\n  4,990 more not shown.")
