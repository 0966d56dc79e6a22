"""The workings of the stand-in. `habana_frameworks`, beside it, has only the vendor's names.

Tensors are plain `torch.Tensor`s on `hpu:0`, and the CPU's kernels compute them at once. So it
tests the kit's calls to the bridge, and says nothing about Gaudi's arithmetic or speed.

STANDIN_FOLDER   holds a record of events for each process, and a lock for each card
STANDIN_CARDS    how many cards there are (2)
"""
