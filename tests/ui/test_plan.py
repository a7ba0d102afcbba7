import json
import re
from urllib.parse import quote

from perf import catalog
from tests.helpers import printed_json
from tests.ui.helpers import answer, cards, points, shared_link, text


def test_the_page_gives_the_commands_answer_and_the_ways_that_it_ranks(visitor):
    flags = {"model": "Qwen3-8B", "quantization": "nf4", "tokens": "1B", "price": "H100=2.5,L4=0.8"}
    printed = printed_json(
        *("plan", "--preset", "typical", "--gpu", "H100,L4"),
        *(word for name, value in flags.items() for word in (f"--{name}", value)),
    )
    query = "&".join(f"plan_{name}={quote(value)}" for name, value in flags.items())
    drawn = visitor.open(f"/plan?plan_gpu=H100&plan_gpu=L4&{query}")
    assert printed["verdict"] in answer(drawn) and len(cards(drawn)) == 4
    costs = re.findall(r'data-title="Cost" class="number">(.*?)<', text(drawn))
    assert costs[:2] == [f"{way['cost']:,.2f}" for way in printed["ways"]]


def test_a_price_is_read_as_people_type_it_and_a_refusal_names_the_field(visitor):
    drawn = visitor.open("/plan?plan_tokens=1B&plan_price=2,50")
    hours, cost = (
        float(re.search(f'data-title="{name}" class="number">(.*?)<', text(drawn))[1].replace(",", ""))
        for name in ("Hours", "Cost")
    )
    assert "1B tokens" in answer(drawn) and abs(cost / hours - 2.5) < 0.01
    assert "“Sequence length” must be at least 1" in text(visitor.open("/plan?plan_seq_len=0"))


def test_what_follows_from_the_length_follows_it_in_a_shared_link_too(visitor):
    address = "/plan?plan_model=Qwen3-VL-32B&plan_gpu=H200"
    own, shared = (
        answer(visitor.open(f"{link}&plan_seq_len=65536"))
        for link in (address, shared_link(visitor.open(address)))
    )
    assert "does not fit" in own and own == shared


def test_pasted_configs_of_one_shape_and_two_families_get_their_own_figures(visitor):
    configs = (catalog.configs()["SmolLM2-135M"] | {"model_type": family} for family in ("llama", "qwen3"))
    llama, qwen = (points(visitor.open(f"/size?plan_config={quote(json.dumps(each))}")) for each in configs)
    assert llama[0]["seconds"] < qwen[0]["seconds"]


def test_a_pasted_config_is_planned_and_explored_at_once(visitor):
    config = quote(json.dumps(catalog.configs()["SmolLM2-135M"] | {"num_hidden_layers": 1}))
    for page in ("plan", "size", "why"):
        shown = answer(visitor.open(f"/{page}?plan_config={config}"))
        assert "the pasted config on RTX 4090" in shown and "×" in shown
