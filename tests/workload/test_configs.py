import json

import pytest

from perf.errors import InputError
from perf.jobs import grid
from perf.workload import configs
from perf.workload.request import Device, Request, plan_for
from tests.helpers import EXAMPLE_CONFIGS, printed_json

GPU = Device("cuda:0", "H100", 80_000, "bf16")
EVERY_LAYER = "down_proj,gate_proj,k_proj,o_proj,q_proj,up_proj,v_proj"
COLUMNS = (
    "model rank dropout seq_len batch grad_accum checkpointing quantization target_modules adapter_precision"
)
EXPECTED = {
    "adapter_config.json": (
        "meta-llama/Llama-3.2-3B-Instruct",
        16,
        0.05,
        2048,
        1,
        4,
        True,
        "none",
        EVERY_LAYER,
        "fp32",
    ),
    "axolotl.yaml": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        32,
        0.05,
        4096,
        2,
        4,
        True,
        "nf4",
        "all-linear",
        "fp32",
    ),
    "llama_factory.yaml": (
        "Qwen/Qwen2.5-7B-Instruct",
        8,
        0,
        1024,
        1,
        8,
        True,
        "none",
        "down_proj,q_proj,v_proj",
        "fp32",
    ),
    "torchtune.yaml": (
        "Llama-3.2-1B",
        64,
        0,
        512,
        4,
        2,
        False,
        "none",
        EVERY_LAYER.replace("k_proj,", ""),
        "bf16",
    ),
    "trl.yaml": ("meta-llama/Llama-3.1-8B-Instruct", 16, 0.05, 2048, 1, 4, True, "nf4", "all-linear", "fp32"),
}
AXOLOTL, TRL = "base_model: Qwen3-8B\nadapter: lora\n", "model_name_or_path: Qwen3-8B\nuse_peft: true\n"
FACTORY = "model_name_or_path: Qwen3-8B\nfinetuning_type: lora\n"
TORCHTUNE = "model:\n  _component_: torchtune.models.qwen2_5.qlora_qwen2_5_7b_instruct\n"


def read(*texts, **flags):
    return configs.apply([configs.parse(f"{i}.yaml", text.encode()) for i, text in enumerate(texts)], flags)


def workload(reading, device=GPU):
    return vars(plan_for(Request(**reading.flags), device).workload)


def said(reading, status):
    return " | ".join(reading.lines(status))


@pytest.mark.parametrize("name", EXPECTED)
def test_each_tools_example_is_its_workload(name):
    reading = configs.apply(configs.load([EXAMPLE_CONFIGS / name]), {})
    job = workload(reading)
    assert tuple(job[column] for column in COLUMNS.split()) == EXPECTED[name]
    assert (job["precision"], job["loss_tokens"]) == ("bf16", job["seq_len"])
    assert "not understood" not in str(reading)


@pytest.mark.parametrize(
    ("text", "defaults"),
    [
        (AXOLOTL, {"seq_len": 512, "batch": 1, "dropout": 0, "checkpointing": False, "grad_accum": 1}),
        (
            FACTORY,
            {"rank": 8, "seq_len": 2048, "batch": 8, "checkpointing": True, "target_modules": "all-linear"},
        ),
        (TRL, {"rank": 16, "dropout": 0.05, "seq_len": 1024, "batch": 8, "target_modules": "q_proj,v_proj"}),
        (TORCHTUNE, {"model": "Qwen2.5-7B", "rank": 8, "checkpointing": False, "quantization": "nf4"}),
        ("peft_type: LORA", {"rank": 8, "dropout": 0, "target_modules": "q_proj,v_proj", "seq_len": 2048}),
    ],
)
def test_what_a_file_leaves_out_is_its_tools_default(text, defaults):
    assert workload(read(text)).items() >= defaults.items()
    assert "'s default" in said(read(text), configs.ASSUMED)


@pytest.mark.parametrize(
    ("text", "column", "value"),
    [
        (AXOLOTL + "lora_dropout: 5e-2", "dropout", 0.05),
        (AXOLOTL + "lora_r: '64'", "rank", 64),
        (AXOLOTL + "bf16: false\nfp16: true", "precision", "fp16"),
        ("base_model: Qwen3-8B\nadapter: QLoRA", "quantization", "nf4"),
        (AXOLOTL + "bf16: false", "precision", "fp32"),
        (AXOLOTL + "load_in_4bit: true", "quantization", "none"),
        (AXOLOTL + "gradient_checkpointing: offload", "checkpointing", True),
        (AXOLOTL + "lora_target_modules: [self_attn.v_proj, lm_head]", "target_modules", "v_proj"),
        (FACTORY + "quantization_bit: 4", "quantization", "nf4"),
        (FACTORY + "quantization_bit: 4\nquantization_method: hqq", "quantization", "none"),
        (FACTORY + "disable_gradient_checkpointing: true", "checkpointing", False),
        (FACTORY + "gradient_checkpointing: false", "checkpointing", True),
        (FACTORY + "pure_bf16: true", "adapter_precision", "bf16"),
        (FACTORY + "lora_target: q_proj, k_proj", "target_modules", "k_proj,q_proj"),
        (FACTORY + "enable_liger_kernel: true", "loss", "fused"),
        (TRL, "loss", "chunked"),
        (TRL + "fp16: true", "precision", "fp16"),
        (TRL + "bf16: false", "precision", "fp32"),
        (TRL + "max_seq_length: 300", "seq_len", 300),
        (TRL + "gradient_checkpointing: 'False'", "checkpointing", False),
        (TORCHTUNE + "  lora_rank: ${rank}\nrank: 32", "rank", 32),
        ("base_model: /mnt/models/Meta-Llama-3.1-8B-Instruct/", "model", "Llama-3.1-8B"),
    ],
)
def test_a_key_means_what_its_tool_means(text, column, value):
    assert workload(read(text))[column] == value


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (AXOLOTL + "load_in_8bit: true", "load_in_8bit"),
        (AXOLOTL + "plugins: [axolotl.integrations.spectrum.SpectrumPlugin]", "SpectrumPlugin"),
        (AXOLOTL + "rl: dpo", "rl: dpo"),
        (AXOLOTL + "lora_target_linear: true\nlora_target_modules: [lm_head]", "lm_head"),
        (AXOLOTL + "fsdp_config:\n  offload_params: true", "one device"),
        (AXOLOTL + "a_key_of_next_year: 3", "a_key_of_next_year (these keys are not understood)"),
        ("base_model: Qwen3-8B", "full training"),
        (FACTORY + "quantization_bit: 8", "quantization_bit: 8"),
        (FACTORY + "quantization_bit: 4", "double_quantization"),
        (FACTORY + "use_unsloth: true", "use_unsloth"),
        (TRL + "lora_modules_to_save: [lm_head]", "lora_modules_to_save"),
        (TRL + "padding_free: true", "padding_free"),
        ("peft_type: LORA\ntarget_modules: '.*(q|v)_proj'", "every linear layer is adapted"),
        ("peft_type: LORA\ntarget_modules: [layers.3.mlp.up_proj]", "in every block"),
        ("peft_type: LORA\nrank_pattern: {v_proj: 4}", "rank_pattern"),
    ],
)
def test_what_is_not_modelled_is_named(text, named):
    assert named in said(read(text), configs.NOT_MODELLED)


@pytest.mark.parametrize(
    ("text", "optimizer"),
    [
        (AXOLOTL + "optimizer: paged_adamw_8bit", "adamw_8bit"),
        (TRL + "optim: adamw_bnb_8bit", "adamw_8bit"),
        (TORCHTUNE + "optimizer:\n  _component_: bitsandbytes.optim.PagedAdamW8bit", "adamw_8bit"),
        (FACTORY + "optim: lion_8bit", "adamw"),
    ],
)
def test_a_step_has_the_files_optimizer_or_says_that_it_has_not(text, optimizer):
    reading = read(text, phase="step")
    assert workload(reading)["optimizer"] == optimizer and workload(read(text))["optimizer"] is None
    assert ("uses AdamW" in said(reading, configs.NOT_MODELLED)) == (optimizer == "adamw")


def test_what_is_off_or_harmless_is_not_named_and_no_secret_is_shown():
    quiet = "use_dora: true\ndeepspeed:\npacking: false\noptim: adamw_torch\nhf_hub_token: x\nseed: 1"
    assert said(read(FACTORY + quiet), configs.NOT_MODELLED) == ""
    assert "hush" not in str(read(FACTORY + "api_password: hush"))


def test_flags_then_later_files_then_a_named_preset_then_defaults():
    reading = read(
        TRL + "lora_r: 4\nmax_length: 64\nlora_dropout: 0.1", "peft_type: LORA\nr: 32", dropout=0.2
    )
    assert workload(reading).items() >= {"rank": 32, "seq_len": 64, "dropout": 0.2, "batch": 8}.items()
    assert "rank 32 (r, of 1.yaml)" in said(reading, configs.TAKEN)
    assert said(reading, configs.OVERRIDDEN) == "dropout (--dropout is given)"
    under_preset = workload(read(TRL + "lora_r: 4", preset="qlora"))
    assert under_preset.items() >= {"rank": 4, "batch": 1, "quantization": "nf4"}.items()


def test_a_flag_is_not_refused_for_what_the_file_says():
    assert workload(read(TRL, phase="inference"))["dropout"] == 0
    assert workload(read(TORCHTUNE + "dtype: bf16", precision="fp32"))["adapter_precision"] == "fp32"
    assert workload(read(TRL + "lora_r: auto", rank=4))["rank"] == 4


def test_automatic_precision_is_fp16_on_a_gpu_without_bf16():
    assert workload(read(AXOLOTL), Device("cuda:0", "T4", 15_000, "fp16"))["precision"] == "fp16"


@pytest.mark.parametrize("name", ["adapter_config.json", "axolotl.yaml"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_the_same(name, encoding):
    text = (EXAMPLE_CONFIGS / name).read_text()
    saved = configs.parse(name, text.replace("\n", "\r\n").encode(encoding))
    assert configs.apply([saved], {}) == configs.apply([configs.parse(name, text.encode())], {})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("notes.yaml", b"just: words", "not a training config"),
        ("empty.yaml", b"", "not a training config"),
        ("list.json", b"[1]", "not a training config"),
        ("swift.yaml", b"model: Qwen/Qwen3-8B\nlora_rank: 8\ntemplate: qwen", "not a training config"),
        ("config.json", b'{"architectures": ["X"]}', "a model's own config"),
        ("training_args.bin", b"\x80\x04\x95\x00", "not plain YAML"),
        ("cut.json", b'{"peft_type": ', "not JSON"),
        ("ia3.json", b'{"peft_type": "IA3"}', "neither LoRA nor DoRA"),
        ("a.yaml", b"base_model: x\nlora_r: 1.5", "In a.yaml, lora_r must be a whole number"),
        ("a.yaml", b"base_model: x\nlora_r: true", "must be a whole number"),
        ("a.yaml", b"base_model: x\nlora_r: [8, 16]", "must be a whole number"),
        ("a.yaml", b"base_model: x\nlora_dropout: 5", "lora_dropout cannot be used.*below 1"),
        pytest.param("huge.yaml", b"#" * 2**21, "too large", id="huge"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(name, content, cause):
    with pytest.raises(InputError, match=cause):
        configs.apply([configs.parse(name, content)], {})


def test_nothing_that_a_file_names_is_executed(tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    with pytest.raises(InputError, match="not plain YAML"):
        read(f"base_model: !!python/object/apply:os.mkdir ['{mark}']")
    (tmp_path / "planted.py").write_text(f"open({str(mark)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    assert read("model:\n  _component_: planted.lora_llama2_7b").flags["model"] == "Llama-2-7B"
    assert not mark.exists()


def test_a_sweep_takes_configs_as_flags_so_an_edited_one_runs_again(tmp_path):
    (job := tmp_path / "job.yaml").write_text(TRL + "max_length: 64")
    (sweep := tmp_path / "sweep.toml").write_text('config = "job.yaml"\nrank = [4, 8]')
    cells = grid.load(sweep)
    assert [(cell.request["rank"], cell.request["seq_len"]) for cell in cells] == [(4, 64), (8, 64)]
    job.write_text(TRL + "max_length: 32")
    assert not {cell.file() for cell in cells} & {cell.file() for cell in grid.load(sweep)}

    sweep.write_text('quantization = ["none", "nf4"]\ntargets = "v_proj,q_proj"')
    lines = printed_json("sweep", sweep, "--config", job, "--preview")
    assert ["nf4" in line["cell"] for line in lines] == [False, True]
    assert all("--seq-len 32" in line["cell"] and "q_proj,v_proj" in line["cell"] for line in lines)


def test_plan_takes_a_config_and_a_models_own_quantization(tmp_path):
    job = printed_json("plan", "--config", EXAMPLE_CONFIGS / "trl.yaml", "--gpu", "RTX 4090")
    assert (job["quantization"], job["rank"], job["fits"]) == ("nf4", 16, True)

    def planned(*flags, **stored):
        config = {
            "hidden_size": 64,
            "num_hidden_layers": 1,
            "n_head": 1,
            "vocab_size": 9,
            "intermediate_size": 8,
        }
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": stored}))
        return printed_json("plan", "--model", tmp_path, "--gpu", "T4", *flags)

    four_bits = planned(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert (four_bits["quantization"], four_bits["precision"]) == ("nf4", "fp16")
    with pytest.raises(InputError, match="stored in awq, which is neither counted nor fused"):
        planned(quant_method="awq")
    assert "stored in awq" in planned("--quantization", "none", quant_method="awq")["notes"][0]


def test_aliases_are_read_until_they_could_multiply_the_file():
    def file(aliases):
        uses = "".join(f"copy_{n}: *shared\n" for n in range(aliases))
        return f"{AXOLOTL}lora_r: &rank 32\nlora_alpha: *rank\nfirst: &shared {{a: 1}}\n{uses}".encode()

    assert configs.parse("few.yaml", file(3)).stated["rank"].value == 32
    with pytest.raises(InputError, match="more than 24 aliases"):
        configs.parse("many.yaml", file(300))
