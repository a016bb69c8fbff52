"""Every setting of a training run, with its default and its limits. docs/training.md describes them."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ttt.errors import ConfigError
from ttt.io.settings import Listed
from ttt.training.values import SWITCH, Amount, Chunk, Count, Fraction, Length, Project, Rows, Tokens, Untyped, Whole

SHARDED_ENGINES = ("fsdp2", "zero2", "zero3")


def require(holds: object, message: str) -> None:
    if not holds:
        raise ConfigError(message)


@dataclass(frozen=True)
class Model:
    base: str | None = None  # the checkpoint to start from
    revision: str | None = None
    architecture: str | None = None  # a config.json: what to build, or what a dry run assumes of an unreachable base
    tokenizer: str | None = None  # by default the base's; "bytes" needs no files
    config: Untyped = field(default_factory=dict)  # changes to config.json


@dataclass(frozen=True)
class FastWeights:
    """What is None comes from the base's own fast weights, or else from `TTTConfig`."""

    layers: Listed[int] | None = None
    chunk: Chunk | None = None
    lr: Amount | None = None
    target: Literal["hidden_states", "input_embed"] | None = None
    proj: bool | None = None
    clip: float | None = None
    conv: bool = True  # False fixes the kernel at the token itself
    init: Literal["zero", "fit"] = "zero"
    fit_tokens: Count = 65536
    rule: str | None = None
    options: Untyped = field(default_factory=dict)  # the rule's own

    def __post_init__(self) -> None:
        require(
            self.init == "zero" or (self.conv and self.proj is not False),
            "`fast_weights.init: fit` fits the convolution and the projection. Leave `conv` and `proj` on.",
        )


@dataclass(frozen=True)
class Lora:
    rank: Rows = 16
    alpha: Amount = 32.0
    dropout: Fraction = 0.0
    targets: Listed[Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]] = field(
        default_factory=lambda: ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    )

    def __post_init__(self) -> None:
        require(self.targets, "`lora.targets` is empty. Name some projections, or set `lora: null`.")


@dataclass(frozen=True)
class Source:
    path: str | None = None  # a file, a folder or a pattern
    hub: str | None = None
    subset: str | None = None
    revision: str | None = None
    split: str = "train"
    column: str = "text"
    document: Literal["file", "paragraph", "line"] = "file"  # of a text file
    weight: Annotated[float, Field(gt=0)] = 1.0  # the source's share of the tokens, against the others'
    streaming: bool = False
    encoding: str | None = None  # of local files

    def __post_init__(self) -> None:
        require(bool(self.path) != bool(self.hub), "Give each source either a local `path` or a `hub` name.")

    @property
    def name(self) -> str:
        return self.path or self.hub or ""


Sources = Listed[Annotated[Source, BeforeValidator(lambda given: {"path": given} if isinstance(given, str) else given)]]


@dataclass(frozen=True)
class Recall:
    """Made-up rows: key and value pairs, a gap, and then every key again."""

    pairs: Rows = 8
    gap: Tokens = 16

    @property
    def length(self) -> int:
        return 4 * self.pairs + self.gap


@dataclass(frozen=True)
class Data:
    sources: Sources = field(default_factory=list)
    held_out: Sources = field(default_factory=list)  # by default the start of each source
    held_out_rows: Rows = 16
    length: Length = 4096
    min_length: Whole = 0
    recall: Annotated[Recall | None, SWITCH] = None

    def __post_init__(self) -> None:
        require(
            self.sources or self.recall,
            "The recipe names no data. Set `data.sources`, as in `data.sources=[books/,notes.jsonl]`.",
        )
        require(
            not (self.recall and (self.sources or self.held_out)),
            "`data.recall` makes its own rows. To train on `data.sources`, set `data.recall=null`.",
        )

    @property
    def row_length(self) -> int:
        return self.recall.length if self.recall else self.length


@dataclass(frozen=True)
class Recipe:
    mode: Literal["scratch", "continued", "fast_weights"]
    model: Model
    data: Data
    fast_weights: Annotated[FastWeights | None, SWITCH] = field(default_factory=FastWeights)  # None trains the baseline
    lora: Annotated[Lora | None, SWITCH] = None
    window: Tokens | None = None  # bound attention as `Stream` does

    steps: Whole = 1000
    batch_size: Rows = 8  # rows in one step, over all ranks
    micro_batch_size: Rows = 1
    learning_rate: Amount = 1e-4
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Amount = 0.02  # below 1, a share of the steps
    weight_decay: Amount = 0.1
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.95
    max_grad_norm: Amount = 1.0
    seed: Whole = 0

    engine: Literal["auto", "ddp", "fsdp2", "zero2", "zero3"] = "auto"
    context_parallel: Rows = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    attention: Literal["auto", "sdpa", "flash_attention_2"] = "auto"
    gradient_checkpointing: bool = False

    output_dir: str = "checkpoints/run"
    resume: bool = False
    log_every: Count = 10
    eval_every: Whole = 500
    save_every: Whole = 500
    keep: Count = 2
    wandb: Project = None

    plugins: list[str] = field(default_factory=list)  # files or modules that register rules
    decay_ratio: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of the steps over which the rate falls
    min_learning_rate: Amount = 0.0
    ranks: Rows | None = None  # the number of processes that the recipe is sized for

    def __post_init__(self) -> None:
        if self.mode == "scratch":
            require(
                self.model.architecture and self.model.tokenizer and not self.model.base,
                "`mode: scratch` needs `model.architecture` and `model.tokenizer`, and no `model.base`.",
            )
        else:
            require(self.model.base, f"`mode: {self.mode}` needs `model.base`: a name on the hub, or a folder.")
        require(
            self.fast_weights or self.mode != "fast_weights",
            "`mode: fast_weights` has nothing to train with `fast_weights: null`. Change one of them.",
        )
        require(
            self.mode == "fast_weights" or not self.lora,
            f"`mode: {self.mode}` trains all weights. Set `lora: null`, or `mode: fast_weights`.",
        )
        require(
            self.fast_weights or self.window is None,
            "`window` moves a chunk at a time, so it needs fast weights. Set `window: null`.",
        )
        require(
            self.mode != "scratch" or not self.fast_weights or self.fast_weights.init == "zero",
            "`fast_weights.init: fit` needs a trained base. From scratch, set it to zero.",
        )
        require(
            self.data.row_length % self.context_parallel == 0,
            f"`context_parallel` ({self.context_parallel}) must divide a row's {self.data.row_length} tokens.",
        )
        require(
            self.attention != "flash_attention_2" or not self.needs_sdpa,
            "`window` and `context_parallel` run on SDPA. Set `attention: auto`.",
        )
        require(self.output_dir, "`output_dir` is empty. Name a folder.")

    @property
    def needs_sdpa(self) -> bool:
        return self.window is not None or self.context_parallel > 1

    def shared_among(self, ranks: int) -> "Recipe":
        """This recipe with a micro-batch no larger than one process's share of the batch."""
        share = max(self.batch_size * self.context_parallel // ranks, 1)
        return replace(self, micro_batch_size=min(self.micro_batch_size, share))

    def accumulation(self, ranks: int) -> int:
        """How many micro-batches each of `ranks` processes runs in one step."""
        require(
            ranks % self.context_parallel == 0,
            f"`context_parallel` is {self.context_parallel}, so the number of processes must be a multiple of "
            f"that; it is {ranks}. Start the run with a launcher in train/, or lower `context_parallel`.",
        )
        at_once = self.micro_batch_size * ranks // self.context_parallel
        require(
            self.batch_size % at_once == 0,
            f"`batch_size` ({self.batch_size}) must be a multiple of the {at_once} rows that {ranks} "
            f"process(es) take at once. Change it, or `micro_batch_size` ({self.micro_batch_size}).",
        )
        return self.batch_size // at_once
