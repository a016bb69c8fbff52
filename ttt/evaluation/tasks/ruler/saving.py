"""A finished job's files, and its optional copy in Weights & Biases."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ttt.evaluation.ledger import Row
from ttt.evaluation.tasks.ruler.charts import plot_needles, plot_scores
from ttt.evaluation.tasks.ruler.tables import notes, tables
from ttt.io.rows import save_results, write_csv, write_text


def save(results: dict[str, Any], predictions: list[Row], title: str, folder: Path) -> None:
    save_results(results, folder)
    write_csv(folder / "predictions.csv", predictions, text_columns=("prediction", "sample"))
    parts = [table.markdown() for table in tables(results)] + ["".join(f"- {note}\n" for note in notes(results))]
    write_text(folder / "results.md", "\n".join(parts))
    needles = [r for r in predictions if r["task"].startswith("niah") and None not in (r["depth"], r["score"])]
    for plot, rows, name in ((plot_scores, results["means"], "scores.png"), (plot_needles, needles, "needles.png")):
        (folder / name).unlink(missing_ok=True)
        if rows and find_spec("matplotlib"):
            plot(rows, title, folder / name)


def log_to_wandb(results: dict[str, Any], project: str, folder: Path | None) -> None:
    import wandb

    config = {key: results[key] for key in ("model", "settings", "environment", "data")}
    with wandb.init(project=project, config=config, dir=folder, job_type="ruler") as run:
        rows = [*results["rows"], *results["means"]]
        run.log({f"{row['arm']}/{row.get('task', 'mean')}/{row['length']}": row["score"] for row in rows})
        for number, table in enumerate(tables(results), 1):
            run.log({f"table {number}": wandb.Table(columns=table.headers, data=table.rows)})
