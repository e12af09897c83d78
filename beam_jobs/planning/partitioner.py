"""A stratified group split: assigns samples to partitions, which are either splits or folds.

A group is never divided, each partition gets about its fraction of every stratum, and a sample that already has a
partition keeps it. There is no random number generator: groups are ordered by their smallest seeded content hash.

1. An unassigned sample whose group has an assigned sample joins that sample's partition.
2. Complex groups are assigned greedily, largest first, as in scikit-learn's `StratifiedGroupKFold`. A group is simple
   if it is one sample or a few byte-identical samples of one stratum, and complex otherwise.
3. The simple groups of each stratum fill what each partition still lacks of its quota, by cut-offs in hash order.
4. A sampled split that is still far too small takes groups from train, by the largest remainder method.

Any change to the arithmetic or to a tie-break changes the splits of users' datasets.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

UNASSIGNED = -1
PARTITION_INPUT_DTYPE = np.dtype(
    [
        ("group_id", "i8"),
        ("stratum", "i4"),  # negative for a sample without a class
        ("source_hash", "u8"),
        ("partition", "i1"),  # UNASSIGNED, or the partition that the sample must keep
        ("is_counted", "?"),  # if False, it counts toward no quota and only pins its group to its partition
    ]
)
# A simple group may fall on either side of a cut-off, so it must be a small part of its stratum.
_MAX_SIMPLE_GROUP_FRACTION = 0.01
# A split with less than this fraction of its target size takes more groups, whatever their strata.
_MIN_FILL_FRACTION = 0.8

type _StratumCounts = list[tuple[int, int]]  # (stratum index, sample count) for each stratum that a group occurs in


@dataclass(frozen=True)
class PartitionSpec:
    """The partitions to fill.

    Attributes:
        fractions: The target fraction of each partition. They sum to 1.
        has_default_partition: Whether the last partition is train, which takes what the others do not need. If
            False, the partitions are folds of equal size.
        keeps_classes_in_default: Whether the default partition must keep a sample of each non-negative stratum.
    """

    fractions: Sequence[float]
    has_default_partition: bool
    keeps_classes_in_default: bool = False

    @classmethod
    def from_fold_count(cls, fold_count: int) -> PartitionSpec:
        return cls([1 / fold_count] * fold_count, has_default_partition=False)


def assign_partitions(samples: np.ndarray, spec: PartitionSpec) -> np.ndarray:
    """Returns the partition index of each of `samples`, an array of `PARTITION_INPUT_DTYPE`.

    The order of `samples` matters only among groups with the same `source_hash`.
    """
    _, group_indices = np.unique(samples["group_id"], return_inverse=True)
    # A group that already spans several partitions gives its new samples the highest one, which for splits is train.
    partition_by_group = np.full(len(samples), UNASSIGNED, np.int8)
    np.maximum.at(partition_by_group, group_indices, samples["partition"])
    partitions = np.where(samples["partition"] == UNASSIGNED, partition_by_group[group_indices], samples["partition"])

    is_counted = samples["is_counted"]
    if (partitions[is_counted] == UNASSIGNED).any():
        partitioner = _GroupPartitioner(spec, samples[is_counted], group_indices[is_counted], partitions[is_counted])
        partitions[is_counted] = partitioner.assign_groups()
    return partitions


class _GroupPartitioner:
    """Steps 2 to 4 of the algorithm. The unassigned groups are indexed in the order of their smallest `source_hash`."""

    def __init__(self, spec: PartitionSpec, samples: np.ndarray, group_ids: np.ndarray, partitions: np.ndarray) -> None:
        self._spec = spec
        self._partitions = partitions
        self._default_partition = len(spec.fractions) - 1

        stratum_values, strata = np.unique(samples["stratum"], return_inverse=True)
        stratum_count = len(stratum_values)
        self._stratum_sizes = np.bincount(strata)
        self._must_stay_in_default = (stratum_values >= 0) & spec.keeps_classes_in_default
        # The number of samples assigned so far, by stratum and partition.
        self._assigned_counts = np.zeros((stratum_count, len(spec.fractions)), np.int64)
        is_assigned = partitions != UNASSIGNED
        np.add.at(self._assigned_counts, (strata[is_assigned], partitions[is_assigned]), 1)

        unassigned = np.flatnonzero(~is_assigned)
        unassigned = unassigned[np.argsort(samples["source_hash"][unassigned], kind="stable")]
        _, first_indices, groups = np.unique(group_ids[unassigned], return_index=True, return_inverse=True)
        groups = np.argsort(np.argsort(first_indices))[groups]  # renumbered in hash order
        group_count = len(first_indices)
        self._unassigned_indices = unassigned
        self._unassigned_groups = groups
        self._group_sizes = np.bincount(groups)
        self._group_partitions = np.full(group_count, UNASSIGNED, np.int8)

        # The matrix of sample counts by group and stratum, in compressed sparse row form.
        cell_keys, self._cell_counts = np.unique(groups * stratum_count + strata[unassigned], return_counts=True)
        self._cell_strata = cell_keys % stratum_count
        self._cell_offsets = np.searchsorted(cell_keys // stratum_count, np.arange(group_count + 1))
        self._group_strata = self._cell_strata[self._cell_offsets[:-1]]  # the lowest, if a group has several

        max_simple_sizes = np.maximum(2, _MAX_SIMPLE_GROUP_FRACTION * self._stratum_sizes[self._group_strata])
        self._is_complex = (np.diff(self._cell_offsets) > 1) | (self._group_sizes > max_simple_sizes)
        hashes = samples["source_hash"][unassigned]
        smallest_hash_by_group = hashes[np.sort(first_indices)]
        self._is_complex[groups[hashes != smallest_hash_by_group[groups]]] = True

    def assign_groups(self) -> np.ndarray:
        """Returns the partition of every sample, including those that had one."""
        self._assign_complex_groups()
        self._assign_simple_groups()
        if self._spec.has_default_partition:
            for partition in range(self._default_partition):
                self._fill_small_partition(partition)
        self._partitions[self._unassigned_indices] = self._group_partitions[self._unassigned_groups]
        return self._partitions

    def _get_stratum_counts(self, group: int) -> _StratumCounts:
        cells = slice(*self._cell_offsets[group : group + 2])
        return list(zip(self._cell_strata[cells].tolist(), self._cell_counts[cells].tolist(), strict=True))

    def _assign_complex_groups(self) -> None:
        """Gives each complex group the partition whose quotas it exceeds least, and of those the emptiest.

        Groups are taken in descending order of the largest fraction that they hold of any stratum.
        """
        # The loop reads single values, for which lists are much faster than arrays.
        fractions = self._spec.fractions
        stratum_sizes = self._stratum_sizes.tolist()
        assigned_counts = self._assigned_counts.tolist()
        partition_sizes = self._assigned_counts.sum(axis=0).tolist()
        sample_count = sum(stratum_sizes)

        def compute_cost(partition: int, stratum_counts: _StratumCounts, group_size: int) -> tuple[float, float]:
            """Returns how far the group would exceed the quotas, then how full the partition is for its fraction."""
            excess = 0.0
            fill = group_size * (partition_sizes[partition] + group_size / 2) / sample_count**2
            for stratum, count in stratum_counts:
                stratum_size = stratum_sizes[stratum]
                assigned_count = assigned_counts[stratum][partition]
                quota = fractions[partition] * stratum_size
                excess += min(count, max(0, assigned_count + count - quota)) / stratum_size
                fill += count * (assigned_count + count / 2) / stratum_size**2
            return round(excess, 9), fill / fractions[partition]

        def is_needed_in_default(stratum: int, count: int) -> bool:
            """Returns whether all other samples of a class are already outside the default partition."""
            if not self._must_stay_in_default[stratum]:
                return False
            return sum(assigned_counts[stratum][:-1]) + count == stratum_sizes[stratum]

        cell_fractions = self._cell_counts / self._stratum_sizes[self._cell_strata]
        group_weights = np.maximum.reduceat(cell_fractions, self._cell_offsets[:-1])
        groups = np.flatnonzero(self._is_complex)
        candidates = [partition for partition, fraction in enumerate(fractions) if fraction]
        for group in groups[np.argsort(-group_weights[groups], kind="stable")].tolist():
            stratum_counts = self._get_stratum_counts(group)
            group_size = int(self._group_sizes[group])
            if any(itertools.starmap(is_needed_in_default, stratum_counts)):
                partition = self._default_partition
            else:
                _, partition = min((compute_cost(index, stratum_counts, group_size), index) for index in candidates)
            self._group_partitions[group] = partition
            partition_sizes[partition] += group_size
            for stratum, count in stratum_counts:
                assigned_counts[stratum][partition] += count
        self._assigned_counts = np.array(assigned_counts)

    def _assign_simple_groups(self) -> None:
        """Cuts each stratum's simple groups, in hash order, into one contiguous range for each partition."""
        simple_groups = np.flatnonzero(~self._is_complex)
        simple_groups = simple_groups[np.argsort(self._group_strata[simple_groups], kind="stable")]
        offsets = np.searchsorted(self._group_strata[simple_groups], np.arange(len(self._stratum_sizes) + 1))
        partition_sizes = self._assigned_counts.sum(axis=0)
        for stratum, (start, stop) in enumerate(itertools.pairwise(offsets.tolist())):
            if start == stop:
                continue
            groups = simple_groups[start:stop]
            assigned_counts = self._assigned_counts[stratum]  # a view
            cumulative_sizes = np.cumsum(self._group_sizes[groups])
            available_count = cumulative_sizes[-1]

            deficits = np.maximum(0, self._compute_quotas(stratum, partition_sizes) - assigned_counts)
            cumulative_deficits = np.cumsum(deficits)
            # The deficits exceed what is available if a partition is over its quota. They then shrink in proportion.
            cutoffs = cumulative_deficits[:-1] * available_count // max(cumulative_deficits[-1], available_count)
            if self._spec.has_default_partition and not assigned_counts[-1]:
                cutoffs = np.minimum(cutoffs, available_count - 1)  # leaves the last group to the default partition

            partitions = np.searchsorted(cutoffs, cumulative_sizes)
            self._group_partitions[groups] = partitions
            added_counts = np.bincount(partitions, self._group_sizes[groups], len(assigned_counts)).astype(np.int64)
            assigned_counts += added_counts
            partition_sizes += added_counts

    def _compute_quotas(self, stratum: int, partition_sizes: np.ndarray) -> np.ndarray:
        """Returns how many samples of `stratum` each partition should end with. They sum to the stratum's size."""
        stratum_size = int(self._stratum_sizes[stratum])
        fractions = self._spec.fractions
        if self._spec.has_default_partition:
            sampled_counts = [_round_half_up(fraction * stratum_size) for fraction in fractions[:-1]]
            return np.array([*sampled_counts, stratum_size - sum(sampled_counts)])

        # The remainder goes first to the folds that already exceed the base quota, and then to the smallest folds.
        base_quota, remainder = divmod(stratum_size, len(fractions))
        assigned_counts = self._assigned_counts[stratum]
        priority_order = np.lexsort((partition_sizes - assigned_counts, assigned_counts <= base_quota))
        quotas = np.full(len(fractions), base_quota)
        quotas[priority_order[:remainder]] += 1
        return quotas

    def _fill_small_partition(self, partition: int) -> None:
        """Moves newly assigned groups from the default partition to `partition` if that is far below its target size.

        That happens if many strata are so small that their quotas round to 0. The strata with the largest remainder
        between their exact quota and their count give a group first.
        """
        fraction = self._spec.fractions[partition]
        size = int(self._assigned_counts[:, partition].sum())
        target_size = _round_half_up(fraction * self._stratum_sizes.sum())
        if size and (size >= _MIN_FILL_FRACTION * target_size or size + 1 >= target_size):
            return

        groups = np.flatnonzero(self._group_partitions == self._default_partition)
        groups = groups[np.argsort(self._group_strata[groups], kind="stable")]
        strata = self._group_strata[groups]
        ranks_in_stratum = np.arange(len(strata)) - np.searchsorted(strata, strata)
        remainders = (fraction * self._stratum_sizes - self._assigned_counts[:, partition])[strata]
        remainders -= ranks_in_stratum * self._group_sizes[groups]  # as if the stratum's earlier groups had moved

        default_counts = self._assigned_counts[:, -1]  # a view
        for group in groups[np.lexsort((groups, -remainders))].tolist():
            if size >= target_size:
                return
            stratum_counts = self._get_stratum_counts(group)
            group_size = int(self._group_sizes[group])
            removes_class = any(
                self._must_stay_in_default[stratum] and default_counts[stratum] == count
                for stratum, count in stratum_counts
            )
            overshoots_target = group_size > 2 * (target_size - size)
            if removes_class or overshoots_target or group_size >= default_counts.sum():
                continue
            self._group_partitions[group] = partition
            size += group_size
            for stratum, count in stratum_counts:
                self._assigned_counts[stratum, partition] += count
                default_counts[stratum] -= count


def _round_half_up(value: float) -> int:
    return int(value + 0.5)
