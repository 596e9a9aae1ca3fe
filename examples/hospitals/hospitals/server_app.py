"""The server."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from flower_onoc import OnocStrategy
from hospitals.task import load_probes

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = OnocStrategy(
        nodes=int(context.run_config["num-nodes"]),
        open_probes=bool(context.run_config["open-probes"]),
        on_metrics=lambda round_, metrics: print("Round", round_, metrics),
    )
    result = strategy.start(grid)
    print("Test accuracy:", result.evaluate_metrics_clientapp[1]["accuracy"])
    print("New images:", strategy.predict(grid, load_probes()).labels.tolist())
