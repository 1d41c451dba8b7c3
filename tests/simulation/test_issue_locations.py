"""A validation issue names each line once, with the column or key that the user wrote."""

import pytest

from evolink_flows.core.errors import InputError
from tests.simulation.pipelines import build_pipeline, make_products
from tests.simulation.simulation import Simulation

ROWS = [product | {"seconds": 999, "photo": "missing.png"} for product in make_products(2)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"pipeline": build_pipeline(model="z-image-trubo", candidates=3)},
            "steps.photo.model in the pipeline:",
        ),
        (
            {"pipeline": build_pipeline(candidates=3, fallback_models=["z-image-trubo"])},
            "steps.photo.fallback_models in the pipeline:",
        ),
        (
            {
                "pipeline": build_pipeline(
                    candidates=3,
                    clip={
                        "input": {"prompt": "a", "image_urls": "{steps.photo.file}", "duration": "{seconds}"}
                    },
                )
            },
            "column 'seconds', steps.clip.input.duration in the pipeline:",
        ),
        (
            {"pipeline": build_pipeline(clip={"input": {"prompt": "a", "image_urls": "{photo}"}})},
            "column 'photo', steps.clip.input.image_urls in the pipeline:",
        ),
    ],
)
def test_pipeline_issue_names_its_source(options, expected):
    with pytest.raises(InputError) as error:
        Simulation().run(ROWS, **options)

    assert f"2 rows (lines 1, 2), {expected}" in str(error.value)


def test_matrix_issue_names_the_option():
    with pytest.raises(InputError, match=r"2 rows \(lines 1, 2\), `matrix` model:"):
        Simulation().run(
            [{"prompt": "a"}, {"prompt": "b"}], matrix={"model": ["z-image-trubo"]}, candidates=3
        )
