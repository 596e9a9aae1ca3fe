"""The methods and baselines, each a `Method` that `sim.registry` lists."""
