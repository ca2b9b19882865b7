"""Fine-tune on conversations: tokenize them once, then train on packed rows, with loss on the answers alone."""

import argparse

import torch
import transformers

import plast_uring as pu


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("chats", help='a file or folder of rows such as {"messages": [...]}')
    add("--out", default="sft", help="the folder for the tokens")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    add("--save", help="a folder for the trained model")
    add("--seq-len", type=int, default=2048, help="at least the longest conversation")
    add("--batch-size", type=int, default=4)
    add("--epochs", type=int, default=1)
    add("--learning-rate", type=float, default=2e-5)
    add("--device", choices=("cpu", "cuda"), default="cpu")
    return parser.parse_args()


def main() -> None:
    args = parse()
    data = pu.pretokenize(args.chats, args.out, tokenizer=args.model, chat=True)
    loader = pu.Loader(
        data,
        seq_len=args.seq_len,
        batch_size=args.batch_size,
        output="transformers",
        framework="torch",
        device=args.device,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    for epoch in range(args.epochs):
        for step, batch in enumerate(loader):
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"epoch {epoch} step {step} loss {loss.item():.3f}")
    if args.save:
        model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
