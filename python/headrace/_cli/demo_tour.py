"""The demo's stages: a ranking model and a retrieval model, each from data to a served answer."""

from __future__ import annotations

import io
import json
from typing import Any

import pyarrow.csv
import pyarrow.parquet as pq

from headrace._cli.demo_shell import Shell, narrate
from headrace._cli.extras import install_command, missing_packages
from headrace._storage.interface import Storage
from headrace._train.samples import sample_files, validation_chances
from headrace.metrics import AUC

_HISTORY_CATEGORY = "cycling"
_HISTORY_LENGTH = 3


class Tour:
    """``rows`` is the number of training rows of the click log. The event log scales with it."""

    def __init__(self, storage: Storage, rows: int, seed: int) -> None:
        self._storage, self._rows, self._seed = storage, rows, seed
        self._shell = Shell(storage)
        self._files = sample_files(rows, seed)
        self._training_flags = "--epochs 2" + (f" --seed {seed}" if seed else "")
        self._results: list[tuple[str, str]] = []
        self._skipped: list[tuple[str, str]] = []
        self._has_extra: dict[str, bool] = {}

    def run(self) -> None:
        self._storage.write("train.parquet", self._files["clicks.parquet"])
        for name in ("validation.parquet", "events.csv", "items.csv"):
            self._storage.write(name, self._files[name])
        narrate("The demo has written synthetic data: a click log and a shop's event log.")
        with self._shell.inside_folder():
            self._train_ranker()
            if self._export("run", "ranker"):
                self._score_row()
            if self._can("prepare", "preparing the events, and so the retrieval model"):
                self._train_retriever()
                if self._export("retrieval-run", "retriever"):
                    self._recommend()
        self._summarize()

    def _can(self, extra: str, stage: str) -> bool:
        """Whether the extra is installed. The first call for a missing one names it."""
        if extra not in self._has_extra:
            self._has_extra[extra] = not missing_packages(extra)
            if not self._has_extra[extra]:
                narrate(f"Skipping {stage}. To see it, run:")
                print(f"#   {install_command(extra)}")
                self._skipped.append(("Skipped", f"{stage}: {install_command(extra)}"))
        return self._has_extra[extra]

    def _train_ranker(self) -> None:
        narrate("Train a ranking model, which predicts clicks. It infers its features.")
        self._shell.run(
            "train --data @train.parquet --validation @validation.parquet --label click "
            f"{self._training_flags} --output @run"
        )
        reached = self._validation("run")["metrics"]["click"]["auc"]
        labels = pq.read_table(self._file("validation.parquet"))["click"].to_numpy()
        best = AUC()
        best.update(labels, validation_chances(self._rows, self._seed))
        self._results += [
            ("Ranking AUC", f"{reached:.3f} (guessing: 0.5, best possible: {best.result():.3f})"),
            ("Ranking report", self._full_name("run/report.html")),
        ]

    def _train_retriever(self) -> None:
        narrate("Turn the events into training rows, each with the user's history until then.")
        self._shell.run(
            "prepare --events @events.csv --user user_id --item item_id --time time "
            "--join @items.csv:item_id --output @rows"
        )
        narrate("Train a retrieval model, which finds a user's next item among all items.")
        self._shell.run(
            "train --data @rows/train --validation @rows/validation --target item_id "
            f"{self._training_flags} --output @retrieval-run"
        )
        validation = self._validation("retrieval-run")
        reached = validation["metrics"]["item_id"]["recall@10"]
        baseline = validation["popularity"]["recall@10"]
        self._results += [
            ("Retrieval recall@10", f"{reached:.3f} (most popular items: {baseline:.3f})"),
            ("Retrieval report", self._full_name("retrieval-run/report.html")),
        ]

    def _export(self, run: str, export: str) -> bool:
        """Returns whether there is now an export that the demo can serve."""
        can_export = self._can("export", "exporting, and so serving")
        if can_export:
            narrate("Export the model, so that it runs without PyTorch.")
            self._shell.run(f"export @{run} --output @{export}")
        return self._can("serve", "serving") and can_export

    def _score_row(self) -> None:
        log = pq.read_table(self._file("validation.parquet"))
        [row] = log.select(["user_id", "item_id", "site", "price"]).drop_null()[:1].to_pylist()
        row["price"] = round(row["price"], 2)
        narrate("Serve the export on a free port, and ask for the probability of a click.")
        [score] = self._shell.ask("ranker", "/predict", {"rows": [row]})["scores"]["click"]
        meaning = f"the probability that user {row['user_id']} clicks item {row['item_id']}"
        self._results.append(("Served score", f"{score:.3f} ({meaning})"))

    def _recommend(self) -> None:
        items = pyarrow.csv.read_csv(self._file("items.csv")).to_pylist()
        category = {item["item_id"]: item["category"] for item in items}
        history = [item for item in category if category[item] == _HISTORY_CATEGORY]
        request = {"rows": [{"history": history[:_HISTORY_LENGTH]}], "k": 10}
        user = f"a user who has seen {_HISTORY_LENGTH} {_HISTORY_CATEGORY} items"
        narrate(f"Serve it, and ask for the top 10 for {user}.")
        [top] = self._shell.ask("retriever", "/recommend", request)["items"]
        self._results.append(("Served top 10", f"for {user}"))
        self._results += [
            ("", f"{rank:>2}. {item:<5} {category[item]}") for rank, item in enumerate(top, 1)
        ]

    def _summarize(self) -> None:
        narrate("Results. The data is synthetic, and AUC and recall come from held-out rows.")
        lines = [*self._results, *self._skipped]
        width = max(len(title) for title, _ in lines)
        for title, text in lines:
            print(f"{title:<{width}}  {text}")
        print(f"\nAll files stay in {self._storage.name} until you delete them.")

    def _validation(self, run: str) -> Any:
        """The validation results of the weights that the run kept."""
        content = self._storage.read(f"{run}/summary.json")
        assert content is not None
        summary = json.loads(content)
        [record] = (each for each in summary["history"] if each["step"] == summary["model_step"])
        return record["validation"]

    def _file(self, name: str) -> io.BytesIO:
        return io.BytesIO(self._files[name])

    def _full_name(self, name: str) -> str:
        return f"{self._storage.name.rstrip('/')}/{name}"
