"""Gives a causal model sparse attention, opens the result, and generates with it."""

from conversion import converted, make_parser
from corpus import python_manual


def main() -> None:
    parser = make_parser(__doc__, "out/retrofit", steps=120)
    parser.add_argument("--tune-steps", type=int, default=30)
    options = parser.parse_args()
    model, tokenizer = converted(options, options.tune_steps)

    length = options.tokens // 2
    prompt = tokenizer(python_manual(), truncation=True, max_length=length, return_tensors="pt")
    text = model.generate(**prompt, max_new_tokens=min(40, length))[0]
    ending, continued = tokenizer.decode(text[:length][-20:]), tokenizer.decode(text[length:])
    print(f"It continues {ending!r} with {continued!r}")


if __name__ == "__main__":
    main()
