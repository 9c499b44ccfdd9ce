"""Continues a prompt with a language model whose weights are larger than the budget."""

import argparse

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import memopt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    parser.add_argument("--budget", default="200MiB")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer(args.prompt)["input_ids"]
    if not prompt:
        parser.error("the prompt is empty")
    # A growing cache would need a plan for each length. A window of the final length needs one, and a causal
    # model does not look at the part that is still empty.
    window = torch.tensor([prompt + [0] * args.tokens])

    def inputs(position: int) -> dict[str, Tensor | bool]:
        return {"input_ids": window, "logits_to_keep": torch.tensor([position]), "use_cache": False}

    module = AutoModelForCausalLM.from_pretrained(args.model).eval()
    model = memopt.optimize(module, inputs(0), budget=args.budget, infer=True)
    del module
    for position in range(len(prompt), window.shape[1]):
        window[0, position] = model(**inputs(position - 1)).logits.argmax().item()

    report = model.report()
    print(tokenizer.decode(window[0]))
    print(f"{report.mode}: used {report.peak_bytes} bytes for {report.parameter_bytes} bytes of weights")


if __name__ == "__main__":
    main()
