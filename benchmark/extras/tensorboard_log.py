"""--tensorboard: each row of the log, and the final scores, as TensorBoard scalars."""

from typing import Any


def attach(run: Any, script: Any) -> None:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise script.UsageError("--tensorboard needs another package: pip install tensorboard") from error

    def begin() -> None:
        writer = SummaryWriter(str(run.path), purge_step=run.global_step + 1)  # later rows will come again

        def write(row: dict[str, Any]) -> None:
            for name, value in row.items():
                writer.add_scalar(name, value, row["global_step"])

        run.callback(writer.close)
        run.listeners["row"].append(write)

    run.listeners["start"].append(begin)
