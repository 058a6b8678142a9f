"""A CodeAgent whose code runs in a sandbox: on briq if BRIQ_API_KEY is set, and on this machine otherwise."""

import argparse
import os
import sys

from smolagents import CodeAgent, InferenceClientModel

from smolagents_briq import BriqExecutor, LocalBackend, SetupError, stop_when_poisoned
from smolagents_briq.testing import ScriptedModel

TASK = "Calculate the first 20 Fibonacci numbers, and their sum."
ACTIONS = (
    "numbers = [0, 1]\nwhile len(numbers) < 20:\n    numbers.append(sum(numbers[-2:]))\nprint(numbers)",
    "total = sum(numbers)\ntotal",
    "final_answer({'last': numbers[-1], 'sum': total})",
)


def choose_model(name, api_base):
    if name is None:
        print("Model: scripted actions. Name a real one with --model.")
        return ScriptedModel(*ACTIONS)
    print(f"Model: {name}, at {api_base or 'Hugging Face'}.")
    if api_base is None:
        return InferenceClientModel(name)
    # This client speaks OpenAI's protocol too, so no further package is needed.
    return InferenceClientModel(api_base, api_key=os.environ.get("OPENAI_API_KEY", "none"), model=name)


def open_executor(is_scripted):
    if os.environ.get("BRIQ_API_KEY"):
        print("Sandbox: briq.")
        return BriqExecutor(recover=True)
    try:
        executor = BriqExecutor(backend=LocalBackend(isolation="auto"), recover=True)
    except SetupError as error:
        if not is_scripted:  # a model's code never runs without isolation
            raise
        print(f"{error}\nSandbox: NONE. The scripted actions are trusted, so they run without isolation.")
        return BriqExecutor(backend=LocalBackend(isolation="none"), recover=True)
    print(f"Sandbox: this machine, under {executor.sandbox.isolation}. Set BRIQ_API_KEY to use briq.")
    return executor


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a model's id on Hugging Face (set HF_TOKEN), or at --api-base")
    parser.add_argument("--api-base", help="the URL of an OpenAI-compatible endpoint (set OPENAI_API_KEY)")
    arguments = parser.parse_args()
    model = choose_model(arguments.model, arguments.api_base)
    with open_executor(is_scripted=arguments.model is None) as executor:
        agent = CodeAgent(tools=[], model=model, executor=executor, step_callbacks=[stop_when_poisoned])
        print("Answer:", agent.run(TASK))


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
