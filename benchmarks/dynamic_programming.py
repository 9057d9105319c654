"""Seconds to values within 1e-6 of the optimum, beside the fastest method of QuantEcon's DiscreteDP."""

import timeit
import tracemalloc
from importlib import metadata
from typing import Any

import numpy as np
from common import Results, clock
from quantecon.markov import DiscreteDP
from scipy import sparse

from sb3_npg.tabular import TabularMDP, evaluate, garnet, policy_iteration

ACCURACY = 1e-6


def dense(n_actions: int, concentration: float, gamma: float) -> TabularMDP:
    rng = np.random.default_rng(0)
    return TabularMDP(rng.dirichlet(np.full(500, concentration), (500, n_actions)), rng.random((500, n_actions)), gamma)


def grid(side: int) -> TabularMDP:
    """A slippery grid with random rewards, which mixes slowly."""
    line = [sparse.eye(side, k=k) + sparse.diags(np.arange(side) == (side - 1) * (k > 0), dtype=float) for k in (1, -1)]
    moves = [sparse.kron(*pair) for step in line for pair in ((step, sparse.eye(side)), (sparse.eye(side), step))]
    return TabularMDP(
        [0.8 * move + 0.05 * sum(moves) for move in moves], np.random.default_rng(0).random((side**2, 4)), 0.95
    )


def compare(mdp: TabularMDP) -> dict[str, Any]:
    is_sparse, truth = sparse.issparse(mdp.matrix), evaluate(mdp, policy_iteration(mdp).actions).v
    pairs = np.divmod(np.arange(mdp.R.size), mdp.n_actions)
    peer = (
        DiscreteDP(mdp.R.ravel(), sparse.csr_matrix(mdp.matrix), mdp.gamma, *pairs)
        if is_sparse
        else DiscreteDP(mdp.R, mdp.P, mdp.gamma)
    )
    # Its epsilon gives values within epsilon / 2. Its policy iteration factorises: too slow if large and sparse.
    solvers = {f"mpi, k={k}": lambda k=k: peer.solve("mpi", epsilon=2 * ACCURACY, max_iter=10**6, k=k) for k in (5, 20)}
    solvers |= {} if is_sparse else {"pi": lambda: peer.solve("pi")}
    solvers["ours"] = lambda: policy_iteration(mdp, ACCURACY)
    seconds = {}
    for name, solver in solvers.items():
        if np.abs(solver().v - truth).max() > ACCURACY:  # this call also compiles
            raise RuntimeError(f"{name} missed the accuracy")
        seconds[name] = min(timeit.repeat(solver, timer=clock, number=1, repeat=2 if is_sparse else 20))
    tracemalloc.start()
    solvers["ours"]()
    memory = tracemalloc.get_traced_memory()[1] / (mdp.matrix.nnz if is_sparse else mdp.matrix.size)
    tracemalloc.stop()
    ratio = min(time for name, time in seconds.items() if name != "ours") / seconds["ours"]
    return {"ratio": ratio, "seconds": seconds, "bytes_an_entry": memory, "quantecon": metadata.version("quantecon")}


if __name__ == "__main__":
    results = Results("dynamic_programming", __doc__)
    results.measure("dense 500 x 10, gamma 0.95", lambda: compare(dense(10, 1.0, 0.95)))
    results.measure("dense 500 x 10, peaked rows, gamma 0.99", lambda: compare(dense(10, 0.01, 0.99)))
    results.measure("sparse 10,000 x 4, 5 successors, gamma 0.99", lambda: compare(garnet(10_000, 4, 5)))
    results.measure("sparse 100,000 x 4, 5 successors, gamma 0.99", lambda: compare(garnet(100_000, 4, 5)))
    results.measure("sparse 100,489 x 4, grid, gamma 0.95", lambda: compare(grid(317)))
