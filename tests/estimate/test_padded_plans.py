import pytest

from perf.errors import InputError
from tests.helpers import invoke, printed_json


def test_a_plan_counts_real_tokens_and_gives_only_ours_the_saving():
    def plan(*flags):
        found = printed_json("plan", "--model", "Llama-3.1-8B", "--gpu", "H100", "--preset", "sft", *flags)
        return {row["implementation"]: row for row in found["side_by_side"]}

    padded, full = plan(), plan("--lengths", "full", "--seq-len", "398", "--loss-tokens", "173")
    assert padded["lora"]["step_ms"] == pytest.approx(full["lora"]["step_ms"], rel=0.02)
    assert 0.45 < padded["fused_reuse"]["step_ms"] / full["fused_reuse"]["step_ms"] < 0.7
    assert padded["lora"]["peak_mib"] > full["lora"]["peak_mib"]  # its longest batch must fit


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("estimate --preset sft", "--lengths full"),
        ("estimate --impl fused_auto", "real device"),
        ("plan --preset sft --mean-seq-len 99", "beside --lengths"),
    ],
)
def test_what_is_not_modelled_is_refused(words, cause):
    with pytest.raises(InputError, match=cause):
        invoke(*words.split(), "--model", "Llama-3.1-8B")
