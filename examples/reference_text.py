"""Real text that needs no download: Python's language reference, which comes with the interpreter."""

from pydoc_data.topics import topics

from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 96


def paragraphs() -> list[str]:
    """Topics quote each other, and a repeated paragraph could be both trained on and held out."""
    return list(dict.fromkeys(part for text in topics.values() for part in text.split("\n\n")))


def passages() -> list[dict[str, list[int]]]:
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n\n".join(paragraphs()), verbose=False)["input_ids"]
    pieces = (tokens[start : start + TOKENS] for start in range(0, len(tokens) - TOKENS, TOKENS))
    return [{"input_ids": piece, "labels": piece} for piece in pieces]
