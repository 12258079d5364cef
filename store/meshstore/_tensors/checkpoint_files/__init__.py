"""Reading and writing checkpoints, on a disk or in object storage.

Every supported format is opened into one description, `model.Checkpoint`, and one writer turns such
a description into files. docs/checkpoint-format.md specifies those files. The public entry points
are `ts.save` and `ts.load`, in `_api/checkpoints.py`.

To follow a save, read in this order:
    saving            Takes a version from the store, and has the volumes write it.
    writing           Divides tensors among files, writes the files, and builds the manifest.
    rewriting         Casts, copies and converts tensors on their way into the files.
    disk_save         Makes the new checkpoint appear atomically on a file system.
    bucket_save       Does the same in object storage, which has no rename.

To follow a load:
    opening           Detects the format at a path, and calls its reader.
    readers/          Read the formats of other tools: Hugging Face, DCP and `torch.save`.
    load_plan         Decides which volume reads which bytes, and how they are verified.
    loading           Runs that plan, as one put for each volume.
    reading           The files as the source of a get, which needs no store.

Our own format:
    manifest          `meshstore.json`, and the reader of a checkpoint that has one.
    safetensors_file  The header of one data file.
    dtypes            The names and sizes of dtypes, in torch and in safetensors.
    plain_values      Values other than tensors, encoded as JSON.

Used in both directions:
    model             `Checkpoint`, `SavedTensor` and `Chunk`: an opened checkpoint.
    delegating        Whether a volume is asked to open a file, and what it is told.
    selecting         `entry=`.
    casting           Which tensors `dtype=` changes.
    files             Reading a file, and the errors for one that is missing or damaged.
    file_names        Which files of a folder are a checkpoint's, and removing those.
    expansion         Limits on how large a value a small file may describe.

Without a store:
    offline           The work of `meshstore verify`, `convert` and `diff`.

A run of a `Checkpointer`:
    run_folder        Its steps, and those that a rollback has set aside.
    lease             Which job may write to it.
    series            Removing a step, and what killed saves left.

The command line imports this package without torch where it can. Only `saving`, `loading`,
`load_plan`, `plain_values` and the readers of pickles need torch at import.
"""
