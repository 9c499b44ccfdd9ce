"""What a run is: one process that times one system. Targets that name the same run share its result."""

from dataclasses import dataclass, field

COMMAND = "mem-opt"
TRACE_GB = {"gpt2-medium": 2, "gpt2-xl": 7, "llama-3b": 13, "llama-7b": 27, "vit-large": 2, "bert-large": 2}
WEIGHTS_GB = {"lora": 17, "qlora": 40, "full-14b": 30}


@dataclass(frozen=True)
class Input:
    """Files that a script writes before any run is timed. `{work}` stands for the work folder."""

    name: str  # of its folder, in the work folder
    command: str
    size_gb: int = 0


@dataclass(frozen=True)
class Run:
    program: str  # a script of the suite, or COMMAND
    arguments: str
    system: str
    seconds: int = field(compare=False)  # about how long it takes after its imports, on an H200
    inputs: tuple[Input, ...] = ()
    fills_host: bool = False  # It takes most of 128 GiB.
    starts_cold: bool = False  # Its time includes planning, so it has an empty cache of its own.

    @property
    def name(self) -> str:
        """Rows are found by this, so a row that was measured with other arguments does not count."""
        return f"{self.program} {self.arguments}".replace("{work}/", "")

    @property
    def is_memopt(self) -> bool:
        return self.system in ("memopt", "trainer", "static", "padded")

    @property
    def limit_s(self) -> int:
        return 2 * self.seconds + 60


DEEPSPEED = Input("deepspeed", "peers.py --build-deepspeed")
LENGTHS = Input("lengths", "lengths.py {work}/lengths")


def traced(workload: str) -> Input:
    return Input(workload, f"workloads.py {workload} {{work}}/{workload}", TRACE_GB[workload])


def command(
    workload: str, budget_gib: int, seconds: int, flags: str = "--clip 1.0", infer: bool = False
) -> Run:
    """The mem-opt command on a traced workload."""
    model = f"{{work}}/{workload}/{workload}"
    words = f"{model}.pt --inputs {model}.batches.pt --budget {budget_gib}GiB --amp bf16 --steps 8"
    words = f"run {words}" if infer else f"train {words} --lr 1e-5 --weight-decay 0.01 {flags}"
    return Run(COMMAND, words.strip(), "memopt", seconds, (traced(workload),))


def on_lengths(batches: str, system: str) -> Run:
    """The mem-opt command on one of the files of lengths.py."""
    words = f"train {{work}}/gpt2-medium/gpt2-medium.pt --inputs {{work}}/lengths/{batches}.pt --budget 4GiB"
    words += " --steps 200 --lr 1e-5 --clip 1 --attention flash"
    return Run(COMMAND, words, system, 25, (traced("gpt2-medium"), LENGTHS), starts_cold=True)


def peer(workload: str, system: str, seconds: int) -> Run:
    return Run("peers.py", f"{workload} {system}", system, seconds, (DEEPSPEED,) * system.startswith("zero"))


def loop(arguments: str, seconds: int) -> Run:
    return Run("loop.py", arguments, "static" if "--static" in arguments else "memopt", seconds)


def job(
    arguments: str, seconds: int, from_files: bool = False, fills_host: bool = False, cold: bool = False
) -> Run:
    name, system, *flags = arguments.split()
    inputs = [DEEPSPEED] * (system == "zero-offload")
    if from_files:
        folder = f"--folder {{work}}/{name}"
        inputs.append(Input(name, f"jobs.py {name} --write {folder}", WEIGHTS_GB[name]))
        arguments += f" {folder}"
    system = "static" if "--static" in flags else system
    return Run("jobs.py", arguments, system, seconds, tuple(inputs), fills_host, cold)
