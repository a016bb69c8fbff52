"""Tell one user's memory a secret, recall it from the weights, and forget it exactly."""

import tempfile

import ttt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACT, QUESTION = "My locker code is 4821.", "What is my locker code?"

print(f"\nA user's memory on {NAME}")
model = ttt.patch(ttt.load(NAME, dtype="float32"), ttt.TTTConfig(rule="ridge"))
tokenizer = ttt.load_tokenizer(NAME)


def ask(session: ttt.Session) -> str:
    answer = session.ask(QUESTION, max_new_tokens=20)
    print(f"{session.name} asks: {QUESTION}\n    {answer.text}")
    return answer.text


with tempfile.TemporaryDirectory() as folder:
    store = ttt.Store(folder)
    mira, tobias = (store.session(name, model, tokenizer) for name in ("mira", "tobias"))
    first = ask(mira)
    write = mira.remember(FACT)
    print(f"mira remembers: {FACT}")
    ask(mira)
    ask(tobias)
    mira.forget(write.id)
    print(f"mira forgets {write.id}")
    print(f"The same as her first answer: {ask(mira) == first}")
