# The paper's perplexity measure, for a checkpoint trained from scratch. Give long texts:
#   ttt eval perplexity --config configs/eval/perplexity.yaml TEXT...
model: checkpoints/scratch-500m/final
arms: [learned-off, learned]
contexts: [2k, 4k, 8k, 16k, 30k]  # ours: with the block, 32K
block: 2048  # ours
out: results/perplexity
