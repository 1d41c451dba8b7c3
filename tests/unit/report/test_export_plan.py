import pytest

from evolink_flows.core.errors import InputError
from evolink_flows.core.money import Currency
from evolink_flows.core.result import Result
from evolink_flows.report.export.names import NameTemplate
from evolink_flows.report.export.planning import ExportOptions, ExportPlan
from evolink_flows.storage import open_store


def build_plan():
    return ExportPlan(open_store("s3://a/job"), open_store("s3://a"), ExportOptions(NameTemplate(None)))


@pytest.mark.parametrize("names", [("a", "A/b"), ("a/b/c", "a/B"), ("\u00e9", "e\u0301")])
def test_file_and_directory_names_collide(names):
    plan = build_plan()
    plan._reserve_name(names[0], "first")
    with pytest.raises(InputError, match="Results 'first' and 'second' both need"):
        plan._reserve_name(names[1], "second")


def test_name_cannot_enter_destination_below_target():
    with pytest.raises(InputError, match="destination's own files"):
        build_plan()._reserve_name("job/media/a.png", "first")


def test_template_renders_every_field():
    result = Result("r/1", "stored", "m", {}, {"sku": 7}, Currency.UC, row_id="r", matrix={"size": "16:9"})
    template = NameTemplate("{step}/{model}/{row_id}-{meta.sku}-{matrix.size}-{candidate}-{index}-{id}.{ext}")
    assert template.build_name(result, 1, "png") == "generate/m/r-7-16_9-1-2-r_1.png"
