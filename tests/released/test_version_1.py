"""What the first release offered still works. The files beside this one were written by that release."""

import json
import pickle
from dataclasses import asdict
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
import torch
import typer.main
from streamlit.testing.v1 import AppTest

import perf.dora
from perf.cli import app
from perf.store.database import Store
from perf.store.schema import to_table
from perf.ui import navigation
from perf.workload.request import Device, Request, plan_for
from perf.workload.setting import as_text
from tests.helpers import printed_json, store_run

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "version-1.json").read_text(encoding="utf-8"))
ASKED = """
import streamlit as st
from perf.ui import job
from perf.ui.kit import link
link.begin("plan")
settled = job.read().settled
st.session_state["asked"] = settled | {"tokens": int(settled["tokens"])}
"""
DEVICES = {
    "cpu": Device("cpu", "CPU (Test)", 16_000, "fp32"),
    "gpu": Device("cuda:0", "H100", 80_000, "bf16"),
}


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items(), ids=RELEASED["flags"])
def test_flags(command, flags):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(flags.split()) <= {flag for p in parameters for flag in (*p.opts, *p.secondary_opts)}


def test_link_parameters():
    assert set(RELEASED["link_parameters"].split()) <= set(navigation.PARAMETERS)


def test_a_shared_link_to_any_page_shows_the_rows_that_it_showed(server, visitor):
    sizes = {"94174f36": "1.59× the speed of PEFT", "2a3056e3": "1.61× the speed of the paper"}
    for link in RELEASED["shared_links"]:
        drawn = visitor.open(f"{link}&extras=on" if link.startswith("/?") else link)  # as the changelog says
        alerts = [a.body for a in drawn.of_kind("alert") if a.format in (a.WARNING, a.ERROR)]
        # A plan is an estimate, which has since been corrected. Its link says so, and nothing else.
        corrected = link.startswith("/plan")
        assert [text for text in alerts if not (corrected and "revised" in text)] == [], link
        assert f"{server.url}{link.partition('?')[0]}" in drawn.text()
        assert sizes.get(dict(parse_qsl(link)).get("setup"), "") in drawn.text()


@pytest.mark.parametrize("link", [link for link in RELEASED["shared_links"] if link.startswith("/plan")])
def test_a_shared_plan_asks_the_same_question(link):
    """The page now opens on a preset, which must show through nowhere."""
    texts = dict(parse_qsl(urlsplit(link).query))
    page = AppTest.from_string(ASKED)
    page.query_params.update(texts)
    asked = page.run(timeout=60).session_state["asked"]
    given = {name.removeprefix("plan_"): text for name, text in texts.items() if name.startswith("plan_")}
    shared = given.keys() & asked.keys() - {"preset"}
    assert len(shared) > 10 and {name: as_text(asked[name]) for name in shared}.items() <= given.items()
    assert asked["quantization"] in (None, "none") and asked["loss"] == "plain"


def test_the_views_have_their_columns_in_order():
    store = Store()
    for view, columns in RELEASED["columns"].items():
        today = store.query(f"FROM {view} LIMIT 0").column_names
        assert [name for name in today if name in columns.split()] == columns.split()


@pytest.mark.parametrize("case", RELEASED["workloads"], ids=lambda case: case["workload_id"])
def test_flags_mean_the_same_workload_under_the_same_id(case):
    # A bare `run` is now TRL's job. As the changelog says, any flag of the workload gives the earlier one.
    plan = plan_for(Request(**case["flags"] or {"phase": "gradient"}), DEVICES[case["device"]])
    assert (
        to_table([asdict(plan.workload) | {"num_gpus": 1}])["workload_id"][0].as_py() == case["workload_id"]
    )
    assert plan.command() == case["command"]


@pytest.mark.parametrize(("name", "sweep"), RELEASED["sweeps"].items(), ids=RELEASED["sweeps"])
def test_a_finished_cell_stays_finished(name, sweep, tmp_path):
    for cell in sweep["cells"].split():
        store_run(cell, {"peft": [1.0]})
    if "toml" in sweep:
        (name := tmp_path / f"{name}.toml").write_text(sweep["toml"])
    outcomes = [line["outcome"] for line in printed_json("sweep", name, "--preview")]
    assert outcomes == ["stored earlier"] * len(sweep["cells"].split())


def test_the_librarys_exports():
    for name in ("FuseReport", "ReuseNormsCallback", "fuse", "reuse_norms", "unfuse"):
        assert name in perf.dora.__all__ and callable(getattr(perf.dora, name))


def test_a_pickled_fused_layer_takes_the_fast_path():
    layer, x, y = pickle.loads((HERE / "fused-linear.pickle").read_bytes())
    torch.testing.assert_close(layer(x), y)
    assert layer.last_backend == "torch"
