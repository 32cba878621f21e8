"""Turns the rounds of compare.py into the tables and the chart of the docs."""

import re
from pathlib import Path
from statistics import median

Rounds = list[dict[str, dict]]


def _median(rounds: Rounds, who: str, figure: str = "tokens_per_second") -> float:
    return median(each[who][figure] for each in rounds)


def _ratios(rounds: Rounds, peer: str) -> list[float]:
    return [each["llmtrain"]["tokens_per_second"] / each[peer]["tokens_per_second"] for each in rounds]


def _table(header: str, rows: list[list[str]]) -> str:
    columns = header.split(" | ")
    return "".join(f"| {' | '.join(row)} |\n" for row in [columns, ["---"] * len(columns), *rows])


def speeds(results: dict[str, Rounds]) -> str:
    rows = []
    for name, rounds in results.items():
        ours = [f"`{name}`", f"{_median(rounds, 'llmtrain'):,.0f}"]
        for peer in list(rounds[0])[1:]:
            ratios = _ratios(rounds, peer)
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one round"
            rows.append([*ours, peer, f"{_median(rounds, peer):,.0f}", f"{median(ratios):.2f}", spread])
            ours = ["", ""]
    return _table("Workload | llmtrain, tokens/s | Peer | Its tokens/s | Ratio | Range", rows)


def costs(results: dict[str, Rounds]) -> str:
    rows = [
        [
            f"`{name}`",
            f"{_median(rounds, 'llmtrain', 'temporary_bytes') / 2**30:.2f}",
            f"{_median(rounds, 'MaxText', 'temporary_bytes') / 2**30:.1f}",  # as closely as it logs them
            f"{_median(rounds, 'llmtrain', 'first_step_seconds'):.1f}",
            f"{_median(rounds, 'llmtrain', 'warm_first_step_seconds'):.1f}",
            f"{_median(rounds, 'MaxText', 'first_step_seconds'):.1f}",
        ]
        for name, rounds in results.items()
        if "MaxText" in rounds[0]
    ]
    return _table("Workload | Temporaries, GiB | MaxText's | First step, s | With a warm cache | MaxText's, cold", rows)


def chart(results: dict[str, Rounds]) -> str:
    """For each workload, every trainer's speed as a share of the fastest one's."""
    shapes, top = [], 10
    for name, rounds in results.items():
        speed = {who: _median(rounds, who) for who in rounds[0]}
        shapes.append(f'<text x="10" y="{top + 12}" font-weight="bold">{name}</text>')
        for who, tokens in speed.items():
            width, colour = 300 * tokens / max(speed.values()), "#1f77b4" if who == "llmtrain" else "#aaa"
            shapes.append(f'<rect x="140" y="{top}" width="{width:.0f}" height="15" fill="{colour}"/>')
            shapes.append(f'<text x="{146 + width:.0f}" y="{top + 12}">{who}: {tokens:,.0f} tokens/s</text>')
            top += 18
        top += 12
    frame = f'xmlns="http://www.w3.org/2000/svg" width="660" height="{top}" font-family="sans-serif" font-size="12"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def write(results: dict[str, Rounds], docs: Path) -> None:
    text = (docs / "benchmarks.md").read_text()
    for table in (speeds, costs):
        mark = f"<!-- {table.__name__}, written by benchmarks/compare.py -->\n"
        text = re.sub(re.escape(mark) + r"(\|.*\n)*", mark + table(results), text)
    (docs / "benchmarks.md").write_text(text)
    (docs / "benchmarks.svg").write_text(chart(results))
