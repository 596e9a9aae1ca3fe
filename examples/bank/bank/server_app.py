"""The server."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from flower_dmlp import DmlpConfig, DmlpStrategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = DmlpStrategy(
        DmlpConfig(max_rounds=int(context.run_config["num-server-rounds"])),
        nodes=int(context.run_config["num-nodes"]),
        on_metrics=lambda round_, metrics: print("Round", round_, metrics),
    )
    result = strategy.start(grid)
    for metrics in result.evaluate_metrics_clientapp.values():
        print("Test AUC:", metrics["auc"])
