from pathlib import Path

# Model-written, with invented values, in the layouts of each tool.
FIXTURES = Path(__file__).with_name("fixtures")
FIGURES = ("time_ms", "tokens_per_s_per_gpu", "peak_mib")


def cells(rows, *columns):
    return [tuple(row[column] for column in columns) if len(columns) > 1 else row[columns[0]] for row in rows]
