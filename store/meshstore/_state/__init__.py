"""The state adapter: the one place that knows what a module or an optimizer is.

It turns objects into flat entries for a put, and back for a get. Put, get, publish, follow, save,
restore and export all use it, so they agree on names, ties, wrappers and optimizers.

| Files                                           | Their job                                      |
|-------------------------------------------------|------------------------------------------------|
| `objects`, `entries`                            | Finding a state's objects, and flattening them |
| `destination`, `matching`, `placeholders`       | The way back: a state as a get's destination   |
| `stateful`, `modules`, `optimizers`             | Loading each kind of object                    |
| `huggingface`, `peft_models` and what they use  | What only transformers and PEFT know           |
| `pretrained`, `exporting`                       | Hugging Face folders, in and out               |
"""
