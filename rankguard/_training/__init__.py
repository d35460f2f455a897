"""The checks of the training state: weights, batches, and where a NaN began.

Torch's global optimizer hooks give the steps, and an adapter for each framework in
`_hooks/frameworks/` says what should be equal. There are no global module hooks, which would break
`fullgraph=True`. No reference to a parameter is kept, not even a weak one.

- Weights are read before the outermost optimizer step, when the last step's averaging or gathering
  is done. The ranks compare a summary, and the facts that explain a difference are fetched only if
  the summaries differ. A model of up to 128 tensors and 4 MiB is swept whole, every 2 or 3 steps at
  first and every 6 to 12 from step 64. A larger one is swept up to eight times less often, 128
  tensors at a time.
- Batches are read at the wrapper's forward passes, in 8 steps of every 8 to 16: a hash of the
  arguments, a few sums of the gradient, and a hash of the random state.
- For NaNs, the inputs, the gradients before their reduction and some weights after the step are
  summed. That covers an eighth of a reduction of over 262,144 values, and one in eight of the
  reductions between a step's first and last eight. Nothing is sent unless a sum is not finite.

If ranks take different numbers of steps with no collective between them, their steps are not
compared until some time after each step has a collective again.

A drift is missed in tensor subclasses other than DTensor, and after a bypass of DDP in a job that
also sends as many numbers as it has trained weights, or an eighth as many at most steps. A flipped
bit is missed in a tensor-parallel copy, and on a GPU without Triton.
"""
