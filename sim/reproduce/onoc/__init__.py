"""`flower-sim reproduce onoc`: the paper's experiments, and the evaluation of the default preset."""

from itertools import chain
from pathlib import Path

import torch

from sim.reproduce import save_sections
from sim.reproduce.onoc.default import evaluate_default_preset
from sim.reproduce.onoc.paper import run_paper_experiments


def run_experiments(output_directory: Path, quick: bool) -> None:
    """Write the tables, figures and report to `output_directory`. A full run uses a GPU if there is one."""
    device = "cuda" if torch.cuda.is_available() and not quick else "cpu"
    sections = chain(run_paper_experiments(quick, device), evaluate_default_preset(quick, device))
    save_sections(output_directory, "ON-OC, reproduced", sections, {"quick": quick, "device": device})
