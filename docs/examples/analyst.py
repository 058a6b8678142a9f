"""The code reads a folder of data, a host tool looks something up in SQLite, and a table and a chart come back.

Needs pandas and Matplotlib on this machine. The model is scripted: put a real one in its place.
"""

import os
import random
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from smolagents import CodeAgent, tool

from smolagents_briq import BriqBackend, BriqExecutor, LocalBackend, attach_figures, stop_when_poisoned
from smolagents_briq.testing import ScriptedModel

IMPORTS = ["pandas", "matplotlib.pyplot"]
ACTIONS = (
    "import pandas as pd\nsales = pd.read_csv('data/sales.csv', parse_dates=['day'])\nprint(sales.describe())",
    "sales['region'] = sales.store.map({int(s): region_of(int(s)) for s in sales.store.unique()})\n"
    "table = sales.pivot_table('amount', sales.day.dt.to_period('M'), 'region', aggfunc='sum')",
    "import matplotlib.pyplot as plt\ntable.plot(title='Sales by region')\nplt.show()",
    "final_answer(table)",
)


def make_csv():
    pick = random.Random(0).randint
    rows = (f"2026-{pick(1, 12):02}-{pick(1, 28):02},{pick(1, 6)},{pick(100, 999)}\n" for _ in range(300_000))
    return ("day,store,amount\n" + "".join(rows)).encode()


def analyse(folder, briq=None):
    """The table, and the chart that the model saw. The folder is mounted on this machine, or uploaded to briq."""
    backend = briq or LocalBackend(isolation="auto", mounts={"data": folder})
    # Host tools run in threads of their own, one call at a time.
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        database.execute("create table stores (id, region)")
        database.executemany("insert into stores values (?, ?)", enumerate(["north", "south", "west"] * 2, 1))

        @tool
        def region_of(store: int) -> str:
            """Looks up the region of a store.

            Args:
                store: The store's number.
            """
            return database.execute("select region from stores where id = ?", [store]).fetchone()[0]

        # The agent's list tells the model what it may import. Only the executor's list installs anything.
        with BriqExecutor(IMPORTS, backend=backend, host_tools=[region_of], rich_values=True) as executor:
            if briq:
                executor.upload(folder, "data")
            agent = CodeAgent(
                tools=[region_of],
                model=ScriptedModel(*ACTIONS),
                executor=executor,
                additional_authorized_imports=IMPORTS,
                step_callbacks=[attach_figures, stop_when_poisoned],
            )
            table = agent.run("From data/sales.csv, make a table and a chart of monthly sales by region.")
    charts = [image for step in agent.memory.steps for image in getattr(step, "observations_images", None) or []]
    return table, charts[-1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        Path(name, "sales.csv").write_bytes(make_csv())
        table, chart = analyse(Path(name), BriqBackend() if os.environ.get("BRIQ_API_KEY") else None)
    chart.save("chart.png")
    print(table, "The chart is in chart.png.", sep="\n")
