"""One kind of product in a model, for any number of tokens."""

from typing import NamedTuple

from te_runtime.benchmark.workload import Workload, count


class Layer(NamedTuple):
    name: str
    n: int
    k: int
    experts: int | None = None
    rows_per_token: int = 1
    count: int | None = None  # type: ignore[assignment]
    batch: int | None = None

    def workload(self, tokens: int, expert_ranks: int) -> Workload:
        """Under even routing, a rank's experts receive as many rows as its tokens send."""
        sizes = {"M": tokens * self.rows_per_token, "N": self.n, "K": self.k}
        m, n, k = (count(size, f"{self.name}'s {axis}") for axis, size in sizes.items())
        what = f"the {self.experts} experts"
        groups = self.experts and share(self.experts, expert_ranks, what, "an expert")
        return Workload(m, n, k, self.name, groups=groups, count=self.count, batch=self.batch)


def share(total: int, ranks: int, what: str, kind: str = "a tensor") -> int:
    if total % ranks:
        raise ValueError(f"{kind}-parallel size of {ranks} does not divide {what}")
    return total // ranks
