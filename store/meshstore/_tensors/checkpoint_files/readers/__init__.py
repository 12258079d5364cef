"""Readers for the checkpoints of other tools. Each returns a `model.Checkpoint`.

    hugging_face  safetensors files: single, with an index, or sharded by torch.
    torch_save    `torch.save` files, and the records in DCP's files, which have the same form.
    safe_globals  The types that we add to torch's `weights_only` unpickler.
    dcp           Folders of `torch.distributed.checkpoint`.
    dcp_metadata  DCP's `.metadata` pickle, parsed without running it.
    megatron      The `common.pt` that Megatron adds to a DCP folder.

`opening` chooses among them, and `manifest` reads our own format. No reader trusts its input, and
none runs an unrestricted pickle without `allow_pickle=True`.
"""
