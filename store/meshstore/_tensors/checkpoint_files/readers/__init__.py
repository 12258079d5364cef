"""Readers for the checkpoints of other tools. Each returns a `model.Checkpoint`.

    hugging_face  Which files of a model's folder to read, and safetensors of other tools.
    torch_save    `torch.save` files, and the records in DCP's files, which have the same form.
    safe_globals  The types that we add to torch's `weights_only` unpickler.
    dcp           Folders of `torch.distributed.checkpoint`, also as Megatron writes them.
    dcp_records   Where DCP's records and their tensors' bytes lie, found without running a pickle.

`opening` chooses among them, and `manifest` reads our own format. No reader trusts its input, and
none runs an unrestricted pickle without `allow_pickle=True`.
"""
