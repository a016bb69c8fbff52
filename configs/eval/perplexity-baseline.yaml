# The baseline of perplexity.yaml: the same blocks, for the model that was trained with no fast weights.
model: checkpoints/scratch-500m-baseline/final
arms: [base]
contexts: [2k, 4k, 8k, 16k, 30k]
block: 2048
out: results/perplexity-baseline
