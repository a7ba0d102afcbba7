import io
from datetime import datetime

import polars as pl
import pytest

from perf.errors import InputError
from perf.importers import gpus
from perf.importers.parsed import MAX_ROWS
from perf.store.schema import WORKLOAD, to_table
from tests.importers.helpers import FIGURES, FIXTURES, cells

TABLES = {
    "readme_table.md": [(512, 4000, 14848), (640, 3200, 16384), (800, 2560, 9472)],
    "seconds_and_gb.csv": [(320, 1600, 4608), (500, 2048, 6144), (800, 1280, 6656), (1280, 1600, 7424)],
    "mixed_units.csv": [(1200, None, 14540.8), (850, None, 9800), (950, None, 12288), (1400, None, 18432)],
    "blank_rows_counted_gpus.csv": [
        (2000, 8192, 53760),
        (None,) * 3,
        (4000, 2048, 62464),
        (250, 32768, 18432),
    ],
}


@pytest.mark.parametrize(("name", "figures"), TABLES.items(), ids=TABLES)
def test_tables_with_units(name, figures, read):
    assert cells(read(FIXTURES / name)[0], *FIGURES) == figures


def test_the_preview_shows_conversions_and_what_is_left_out(read):
    assert "(s × 1000)" in (said := read(FIXTURES / "seconds_and_gb.csv")[1]) and "GB, read as GiB" in said
    rows, said = read(FIXTURES / "blank_rows_counted_gpus.csv")
    assert cells(rows, "gpu", "num_gpus", "status")[1:3] == [("H100", 8, "oom"), ("H100", 32, "ok")]
    assert "no time or rate: lines 6, 7" in said


@pytest.mark.parametrize(
    ("text", "mapping", "column", "value"),
    [
        ("x,Dauer (s)\na,1.1\n", ["time_ms=Dauer (s)"], "time_ms", 1100),
        ("x,Dauer\na,1.1\n", ["time_s=Dauer"], "time_ms", 1100),
        ("x,Dauer\na,1.1 s\n", ["time_ms=Dauer"], "time_ms", 1100),
        ("time_ms,Speicher [GB]\n1,2\n", ["peak_mib=Speicher [GB]"], "peak_mib", 2048),
        ("gpus,Total rate\n4,1000\n", ["tokens_per_s_per_gpu=Total rate"], "tokens_per_s_per_gpu", 250),
        ("x,it/s\na,2.5\n", [], "time_ms", 400),
        ("x,Speed\na,1.5 s/it\n", [], "time_ms", 1500),
        ("x,Throughput\na,12.5k tok/s\n", [], "tokens_per_s_per_gpu", 12500),
        ("x,step time\na,512 ± 3 ms\n", [], "time_ms", 512),
        ("seq_len,time_ms\n4k,1\n", [], "seq_len", 4096),
        ("model,step time\n,(s)\nA,0.5\n", [], "time_ms", 500),
        ("gpus,samples/s per GPU\n4,2\n", [], "samples_per_s", 8),
        ("gpus,seq_len,global_batch,time_ms,tokens/s\n4,100,8,1000,800\n", [], "tokens_per_s_per_gpu", 200),
        ("Name,State,iteration-time\na,finished,7.5\n", [], "time_ms", 7500),
        ("Name,lm loss,throughput\na,2.5,356\n", [], "reported_tflops_per_gpu", 356),
        ("x,throughput/device/tokens_per_sec\na,90\n", [], "tokens_per_s_per_gpu", 90),
        ("x,throughput/tflops,throughput/tflops/device\na,25600,400\n", [], "reported_tflops_per_gpu", 400),
        ("model;gpu;time_ms;peak_mib;cuda\nA;H100;812,250;9,5;12.4\n", [], "time_ms", 812.25),
        ('[{"model": "a", "step_time_s": 0.5}]', [], "time_ms", 500),
    ],
)
def test_a_unit_or_a_scope_is_part_of_the_number(text, mapping, column, value, read):
    assert cells(read(text, mapping=mapping)[0], column) == [value]


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        ("x,step time\na,0.5\n", "unit of 'step time'.*time_s=step time"),
        ("x,step time\na,0.5 s\nb,400\n", "unit of 'step time'"),
        ("Name,State,throughput\na,finished,356\n", "nothing in it is known.*It has throughput"),
        ("x,time_ms\na,5 furlongs\n", "line 2.*no unit known"),
        ("x,Training time (min)\na,42\n", "nothing in it is known.*Training time"),
        ("gpu,tokens/s\n8x H100,8000\n", "one GPU's rate, or the whole job's"),
        ("x,Total tokens/s\na,8000\n", "does not give num_gpus"),
        ("model;gpu;time_ms;cuda\nA;H100;812,250;12.4\n", "fraction or thousands"),
        (
            'model,gpu,time_ms,notes\nA,H100,10,"big batch\nB,H100,20,ok\nC,H100,30,ok\n',
            "line 2 opens a quot",
        ),
        ('model,notes,time_ms\nA,"big,10\nB,ok,20\nC,5",30\n', "line 2 opens a quot"),
        ("date,time_ms\n03/04/2026,1\n", "day or the month first.*--dates"),
    ],
)
def test_what_a_table_leaves_open_is_asked(text, asked, read):
    with pytest.raises(InputError, match=asked):
        read(text)


def test_a_column_that_is_not_needed_stays_a_tag_until_its_question_is_answered(read):
    (row,), said = read("time_ms,peak memory,batch size\n5,14.2,auto\n")
    assert cells([row], "peak_mib", "tag:peak memory", "tag:batch size") == [(None, "14.2", "auto")]
    assert "peak_gib=peak memory" in said


def test_rows_that_are_no_results_are_left_out_and_said_so(read):
    text = 'model,gpu,time_ms,notes\n,,ms,\nA,H100,10,"two\nlines"\nB,H100,,\nZ,H100,0,\nTotal,,10,\nC,H100,3'
    rows, said = read(text)
    assert cells(rows, "model", "tag:notes") == [("A", "two\nlines")]
    for reason in ("units: line 2", "rate: line 5", "rate: line 6", "others: line 7", "cut short: line 8"):
        assert reason in said


def test_methods(read):
    methods = (
        "LoRA (r=8)",
        "DoRA",
        "QLoRA",
        "QDoRA",
        "Full fine-tuning",
        "\uff2c\uff4f\uff32\uff21",
        "IA3",
        "AdaLoRA",
    )
    rows, _ = read("Method,time_ms\n" + "".join(f"{method},1\n" for method in methods))
    assert cells(rows, "implementation") == ["lora", "dora", "lora", "dora", "full", "lora", "ia3", "adalora"]
    assert cells(rows, "quantization")[1:4] == [None, "nf4", "nf4"] and rows[0]["rank"] == 8
    assert cells(read("x,time_ms\na,1\n", ["method=freeze"])[0], "implementation") == ["freeze"]


@pytest.mark.parametrize("header", ["Training time (min),x", "train_runtime,x", "Time (s),Steps"])
def test_a_whole_runs_time_is_not_offered_as_a_steps(header, read):
    with pytest.raises(InputError, match="is the time of many steps") as refusal:
        read(f"model,{header}\na,42,100\nb,50,100\n")
    assert "--map" not in str(refusal.value) and not refusal.value.__cause__.questions


def test_mlflows_runs(read):
    text = "Start Time,Duration,Run ID,Name,Source Type,Status,_name_or_path,lora_r,use_dora,train_runtime,"
    text += "train_steps_per_second,eval_steps_per_second\n"
    text += "2026-03-14 09:30:00,4.2min,a1,x,LOCAL,FINISHED,org/m,16,True,250,0.8,9\n"
    text += "2026-03-14 09:40:00,5s,a2,y,LOCAL,FAILED,org/m,16,False,,,\n"
    rows, said = read(text)
    assert cells(rows, "model", "implementation", "status", "time_ms") == [
        ("org/m", "peft", "ok", 1250),
        ("org/m", "lora", "error", None),
    ]
    assert "MLflow" in said


def test_every_table_of_a_readme(read):
    text = "| Flag | Does |\n|---|---|\n| -x | y |\n\n" + (FIXTURES / "readme_table.md").read_text()
    text += "\nMore:\n\nMethod | ms/step\n--- | ---\n[**DoRA**](x.md) | **1,024** (2.0x)\n"
    assert cells(read(text)[0], "time_ms") == [512, 640, 800, 1024]


@pytest.mark.parametrize(
    ("written", "gpu", "count"),
    [
        *[("32x H100 80G", "H100", 32), ("8×A100-80GB", "A100 80GB", 8), ("H100 SXM x4", "H100", 4)],
        *[("RTX 4090", "RTX 4090", None), ("2 x 4090", "RTX 4090", 2), ("MI300X", "MI300X", None)],
        *[("H100 PCIe", "H100 PCIe", None), ("H100 94GB", "H100 94GB", None), ("L40S", "L40S", None)],
    ],
)
def test_gpus_as_people_write_them(written, gpu, count):
    assert (gpus.name(written), gpus.count(written)) == (gpu, count)


def test_an_a100_gets_the_catalogs_choices(read):
    assert "gpu=A100 40GB" in read("gpu,time_ms\nA100,1\n")[1]
    assert cells(read("gpu,time_ms\nA100,1\nH100,1\n", ["gpu=A100 80GB"])[0], "gpu") == ["A100 80GB", "H100"]


def test_a_rate_above_the_peak_is_questioned(bring, read):
    text = "model,gpu,precision,seq_len,tokens_per_s_per_gpu\nLlama-3.1-8B,H100,bf16,2048,80000\n"
    assert "above the GPU's peak" in read(text)[1] and "peak" not in read(text.replace("80000", "8000"))[1]
    (row,) = bring(text)
    assert row["mfu"] is None and "above" in row["why_blank"]


@pytest.mark.parametrize(
    "written",
    ["3/14/2026 9:30 AM", "14/03/2026 09:30", "14.03.26 09:30:00", "2026/03/14 09:30", "14-Mar-26 9:30",
     '"March 14, 2026 9:30 am"', "46095.3958333", "2026-03-14T10:30:00+01:00"],
)  # fmt: skip
def test_dates_as_spreadsheets_write_them(written, read):
    assert cells(read(f"date,time_ms\n{written},1\n")[0], "created_at") == [datetime(2026, 3, 14, 9, 30)]


def test_one_date_settles_its_column_and_else_the_flag_does(read):
    assert read("date,time_ms\n03/04/2026,1\n13/04/2026,2\n")[0][0]["created_at"].month == 4
    assert read("date,time_ms\n03/04/2026,1\n", order="month-first")[0][0]["created_at"].month == 3


def test_too_many_rows_are_refused_whatever_the_files_size(read):
    pl.DataFrame({"time_ms": [1] * (MAX_ROWS + 1)}).write_parquet(parquet := io.BytesIO())
    for content in (parquet.getvalue(), "x,time_ms\n" + "a,1\n" * (MAX_ROWS + 1)):
        with pytest.raises(InputError, match="more than 250,000 rows"):
            read(content)


def test_whole_columns_get_the_ids_and_rates_that_single_rows_do(read):
    text = (
        "model,implementation,rank,batch,grad_accum,gpus,seq_len,dropout,checkpointing,quantization,time_ms\n"
    )
    text += '"é ""q""",peft,8,2,4,2,128,0,true,none,10\nb,lora,8,,,,,0.05,false,nf4,20\n'
    rows, _ = read(text)
    given = [{c: row[c] for c in (*WORKLOAD, "time_ms") if c != "global_batch"} for row in rows]
    derived = ("workload_id", "global_batch", "tokens_per_s_per_gpu")
    assert cells(rows, *derived) == cells(to_table(given).to_pylist(), *derived)
