"""The planner: works out which stored bytes go where in a reader's tensors.

Writers and readers shard a tensor in different ways, over different numbers of ranks. Nobody
gathers the whole tensor. Instead each reader intersects the region that it wants with the region
that each writer stored, and copies the overlaps straight into place. That is pure geometry, so
nothing here does I/O or imports torch.

The invariant is that each wanted element is copied exactly once, and no other element is copied.
The catalog sees to it that the regions of a version cover the tensor and are either equal or
disjoint. So it is enough to pick one holder of each distinct region, the nearest.

Say a model has three float32 weights of shape (6, 4). Two writers stored them with Shard(0), and a
reader wants columns 2:4 of each:

1. The placements become *regions*. Writer 0 holds rows 0:3 and writer 1 holds rows 3:6.
2. The three weights have the same dtype and layout, so they form one group and are planned once. In
   a writer's extent their shards of 48 bytes lie 64 bytes apart.
3. Intersecting the regions gives one *piece* for each writer: 3 rows of 2 columns.
4. Each piece becomes one row in each table of a copy plan, and that row serves all three weights:

    piece   source, in that writer's extent                target, in each of the 3 tensors
    0       3 x 3 runs of 8 bytes from byte 8              24 bytes from byte 0
    1       3 x 3 runs of 8 bytes from byte 8              24 bytes from byte 24

With 300 such weights the plan would still have two rows. It holds no addresses, so the next version
reuses it.

The files, in the order in which a get uses them:

    ../regions.py   Regions and layouts, the normal form of every sharding.
    placements.py   Turns DTensor placements into a layout (step 1).
    slices.py       Does the same for a `TensorSlice`.
    contents.py     Merges the schemas of a version's parts, and groups its entries (step 2).
    pieces.py       Intersects regions (step 3).
    reads.py        Makes a copy plan for each volume (step 4). Start with `plan_reads`.

And for particular features:

    mapping.py      Destination entries that are made of other entries: `Concat`, `Stack`...
    strided.py      Finds the regions that a strided view of a stored tensor shows.
    flat.py         Finds the boxes that a range of a flattened tensor covers.
    reshard.py      Lists every rank's transfers without a store, for `meshstore plan`.
    notation.py     Reads and writes layouts as text, such as "2x4:R,S1".
"""
