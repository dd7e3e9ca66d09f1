"""The edition in which each rule of the estimate and of the rewrite came in.

A stored plan keeps its peak because the rules of its own edition derive its order and its copies.
"""

CPU_HABITS = 2
"""`_graph/cpu.py`, and that a CPU starts each op as early as it can."""
LOST_OVERWRITES = 2
"""Nothing writes over a buffer that is copied off the device."""
SCATTERS = 3
"""`_graph/scatters.py`, and that a scatter writes over its operand."""
RESHAPED_FILLS = 3
"""A constant is pinned though a reshape lies between it and a CPU's reduction."""
MATRICES = 3
"""`_graph/gpu.py`."""
LOOP_TIMES = 3
"""An op with a body takes the time of that body alone, however large its operands are."""
PROGRAMS = 4
"""A program joins its `cond`s, and hands over what a backward body returns of the forward one's."""
CROWDS = 4
"""A `shard_map` is planned with regard to the others whose saved values wait beside its own."""
CHUNKS = 4
"""On a CPU, a chunk pays for its own loop, and reads the end of its stack from the cache."""
LONE_STACKS = 4
"""On a CPU, the stacks of a scan that is in no pair wait for their stage too."""
MELTED = 4
"""`_graph/cpu.py`: the matmuls that melt into a softmax, and what random bits take."""
SUBSTITUTES = 4
"""`_rewrite/substitutes.py`. It goes by the edition of the program."""
LAUNCHES = 5
"""`_graph/launches.py`: a scan's body of small ops is priced by its kernels, and can be loose."""
EPILOGUES = 5
"""On a GPU, no barrier comes between a matmul and the addition that melts into it."""
OUTER_PRODUCTS = 5
"""`_graph/outer.py`."""
STACK_COPIES = 5
"""On a CPU, it takes time to stack much."""
SPOT_COPIES = 5
"""A CPU makes a small copy on the spot: its calls are cheap, and nothing overlaps with it."""
CONVOLUTIONS = 6
"""`_rewrite/convolutions.py`. It goes by the edition of the program."""
SECTIONS = 7
"""`sections.py`, on a GPU."""
SIBLINGS = 8
"""`_rewrite/siblings.py`."""
ROW_STATISTICS = 8
"""`_graph/rows.py`, on a GPU."""
PARTLY_MANUAL = 9
"""The probe enters a `shard_map` that leaves axes automatic. It goes by the program's edition."""
KERNELS = 10
"""An op that touches only Refs of its own is a function. It goes by the program's edition."""
GROUPS = 11
"""`_rewrite/groups.py`. It goes by the edition of the program."""
WIDE_POOLS = 11
"""`_rewrite/wide_pools.py`. It goes by the edition of the program."""
INDICES = 11
"""`_rewrite/indices.py`. It goes by the edition of the program."""
GPU_POOLS = 11
"""`_rewrite/pooling.py` on a GPU too. It goes by the edition of the program."""
LOOP_OPERANDS = 12
"""`_graph/operands.py`. It goes by the edition of the program."""
ROUNDINGS = 13
"""`_graph/roundings.py`: some roundings may run twice. It goes by the edition of the program."""
BRANCHES = 13
"""`Graph.spares_branches`. It goes by the edition of the program."""
SLOW_OPS = 14
"""`_graph/slow_ops.py`, on a CPU."""
CONSTANTS = 14
"""`_rewrite/constants.py`. It goes by the edition of the program."""
FOLLOWERS = 15
"""A CPU too remakes what follows a rounding. It goes by the edition of the program."""
CLIPS = 15
"""`max` and `min` are remade though they are compared. It goes by the edition of the program."""
TRANSPOSES = 15
"""A matmul takes two transposes that cancel. It goes by the edition of the program."""
SLICES = 16
"""`slices.py`. It goes by the edition of the program."""
OVERWRITES = 16
"""`_rewrite/overwrites.py`. It goes by the edition of the program."""
ORDER = 17
"""`_graph/order.py`. It goes by the edition of the program."""
FUSIONS = 17
"""`Graph.fuses_freely`, on a GPU. It goes by the edition of the program, but not under the first
edition's estimate, whose use is to find other plans."""
PICKS = 17
"""`_graph/picks.py`, on a GPU. It goes by the edition of the program."""
MASKS = 17
"""`_graph/masks.py`. It goes by the edition of the program."""
BATCHES = 17
"""`_graph/gpu.py`: batched matmuls and unit axes. It goes by the edition of the program."""
LEAN_SPLITS = 17
"""`Means.splits_leanest`. It goes by the edition of the program. No stored plan depends on it, but
the search by the edition before has to find what it used to."""
UNROLLED_CHUNKS = 18
"""`Range.is_unrolled`. It goes by the edition of the program."""
SPLITS = 18
"""`_graph/splits.py`. It goes by the edition of the program."""
LAST_STEPS = 18
"""`Graph.finishes_functions`. It goes by the edition of the program."""
NORMS = 19
"""`Graph.fuses_norms`, on a GPU. It goes by the edition of the program."""
NOISE = 19
"""`_graph/noise.py`, on a GPU. It goes by the edition of the program."""
MELTED_OPERANDS = 20
"""On a CPU, the operands of a matmul that melts wait in its result's place."""
LONE_TRIPS = 20
"""A scan's range of one iteration that copies has no loop. It goes by the program's edition."""
PARTNERS = 20
"""A scan is joined with its own gradient before any other. It goes by the program's edition."""
PULLBACKS = 20
"""Each call of a pullback is a phase, and scans are unrolled. It goes by the program's edition."""
COLLECTIVES = 21
"""`_graph/collectives.py`. It goes by the edition of the program."""
TILES = 22
"""`_graph/folding.py`, where the plan says so. It goes by the edition of the program."""
MAPPED_MASKS = 22
"""`_graph/masks.py` looks through several broadcasts. It goes by the edition of the program."""
LOGITS = 23
"""`_graph/logits.py`, where the plan says so. It goes by the edition of the program."""
QUERIES = 24
"""Tiles of scores may split sums, and may be fine. It goes by the edition of the program."""
LIFTED_MASKS = 24
"""`_graph/lifted_masks.py`. It goes by the edition of the program."""
SHIFTS = 25
"""`_graph/shifts.py`. It goes by the edition of the program."""
DRAWS = 25
"""Fine tiles make dropout's mask. It goes by the edition of the program."""
CROPS = 25
"""`_graph/crops.py`. It goes by the edition of the program."""
RECTIFIERS = 26
"""`_graph/rectifiers.py`. It goes by the edition of the program."""
UNIT_POOLS = 26
"""`_rewrite/pooling.py` for a window of one element. It goes by the edition of the program."""
POOLED_FILLS = 26
"""On a CPU, a constant is pinned before a pool too, and so are a sigmoid's ones."""
CUDNN = 26
"""`_graph/cudnn.py`, and that a convolution has `EPILOGUES`. It goes by the program's edition."""
TILED_TIES = 27
"""Tiles hold any elementwise op, and make ties again. It goes by the edition of the program."""
BIASES = 27
"""Fine tiles make a learned bias and its gradient. It goes by the edition of the program."""
GRAMS = 27
"""`_graph/grams.py`. It goes by the edition of the program."""
UNIT_TILES = 27
"""On a CPU, a tile of one example or head takes more memory, as one of a batch of one does."""

FIRST, LATEST = 1, 27
