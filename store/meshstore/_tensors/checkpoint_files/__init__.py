"""Reading and writing checkpoints, on a disk or in object storage.

Every supported format is opened into one description, `model.Checkpoint`, and one writer turns such
a description into files. docs/checkpoint-format.md specifies those files. The public entry points
are `ts.save` and `ts.load`, in `_api/checkpoints.py`.

To follow a save, read in this order:
    saving            Takes a version from the store, and has the volumes write it.
    writing           Divides tensors among files, writes the files, and builds the manifest.
    rewriting         What is to be written: casts, copies and conversions of the tensors.
    disk_save         Makes the new checkpoint appear atomically on a file system.
    bucket_save       Does the same in object storage, which has no rename.

To follow a get from files, as in `load_pretrained` or a restore on one or two ranks:
    opening           Detects the format at a path, and calls its reader.
    manifest          `meshstore.json`, and the reader of a checkpoint that has one.
    model             `Checkpoint`, `SavedTensor` and `Chunk`, and the `Reader` of their bytes.
    reading           The files as the source of a get, which needs no store.

A load, as in any larger restore, opens the files in the same way, and has the volumes read them:
    load_plan         Decides which volume reads which bytes, and how they are verified.
    loading           Runs that plan, as one put for each volume.

The formats:
    readers/          Those of other tools: Hugging Face, DCP and `torch.save`.
    safetensors_file  The header of one data file.
    plain_values      Values other than tensors, encoded as JSON.

Used in both directions:
    batching          Batches of work, and reports of progress.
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
`load_plan`, `reading`, `plain_values` and the readers of pickles need torch at import.
"""
