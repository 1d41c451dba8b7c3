"""Exports from flows, against a real server."""

import runpy
import uuid

import boto3
import duckdb
import pytest

from evolink_flows import IncompleteError, InputError, bulk_generate
from tests.integration.deployments.harness import ROOT
from tests.integration.results.helpers import BY_SKU, list_names, make_products, read_metadata

pytestmark = [pytest.mark.xdist_group("flows"), pytest.mark.usefixtures("server")]


def test_catalogue_example(account, tmp_path):
    with duckdb.connect(database := str(tmp_path / "catalogue.duckdb")) as connection:
        connection.sql("""CREATE TABLE products AS FROM (VALUES ('007', 'mug', 'spring', true),
            ('008', 'lamp', 'autumn', true), ('009', 'vase', 'spring', false)) AS t(sku, name, campaign, is_listed)""")
    boto3.client("s3").create_bucket(Bucket=(shop := f"shop-{uuid.uuid4().hex}"))
    publish_catalogue = runpy.run_path(ROOT / "examples/catalogue_to_shop.py")["publish_catalogue"]
    records = publish_catalogue(database, shop=f"s3://{shop}", **account.flow_parameters)
    assert list_names(f"s3://{shop}") == ["007.mp4", "007.png", "008.mp4", "008.png"]
    assert read_metadata(f"s3://{shop}")["008.png"]["prompt"] == "A studio photo of a lamp"
    assert {record["meta.campaign"]: record["spent_uc"] * 2 for record in records} == {
        "spring": account.books.spent_uc,
        "autumn": account.books.spent_uc,
    }


def test_export_parameters_are_validated_before_purchase(account, tmp_path):
    def run_flow(skus, **parameters):
        return bulk_generate(make_products(*skus), yes=True, **account.flow_parameters, **parameters)

    for parameters, message in [
        ({"export_name": BY_SKU}, "without `export_to`"),
        ({"export_to": str(tmp_path), "export_metadata": "sku"}, "unknown name 'sku'"),
        ({"export_to": account.destination}, "is the destination"),
        ({"export_to": str(tmp_path), "export_name": BY_SKU}, "both need the name"),
    ]:
        with pytest.raises(InputError, match=message):
            run_flow(["a", "A"], **parameters)
    assert account.books.spent_uc == 0

    (tmp_path / "b.png").write_bytes(b"mine")
    with pytest.raises(IncompleteError, match=r"has the name: b\.png") as raised:
        run_flow(["a", "b"], export_to=str(tmp_path), export_name=BY_SKU, export_metadata="meta.sku")
    assert raised.value.summary.ok
    assert {name: row["meta.sku"] for name, row in read_metadata(tmp_path).items()} == {"a.png": "a"}
