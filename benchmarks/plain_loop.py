"""`llama+small` trained with nothing of the kit's but its model and batches. For `make bench`."""

from __future__ import annotations

from benchmarks.cells import run_notebook


def main() -> None:
    notebook = run_notebook("llama", until="make_optimizer", size="small")
    model = notebook["make_model"]().train()
    optimizer = notebook["make_optimizer"](model)
    for batch in notebook["batches"]:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
