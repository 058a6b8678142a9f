import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from smolagents_briq import AsyncBriqExecutor, BriqBackend, BriqExecutor, run_agent
from support.helpers import agent_for, run_script
from support.tools import Host


@pytest.fixture(scope="module")
def exporter():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    yield exporter
    exporter.shutdown()


@pytest.mark.anyio
async def test_spans_nest_under_the_callers_and_hold_no_content(exporter, cloud):
    exporter.clear()
    backend = BriqBackend(client=cloud.client(), secret_env={"KEY": "private"})
    with trace.get_tracer("test").start_as_current_span("request"):
        async with AsyncBriqExecutor(backend=backend, host_tools=["host"]) as executor:
            actions = ["print('private'); raise ValueError('private')", "final_answer(host('private'))"]
            await run_agent(agent_for(executor.blocking, *actions, tools=[Host(str)]), "Go.")
    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name.removeprefix("smolagents_briq.") for span in spans}
    assert {(names[span.context.span_id], names[span.parent.span_id]) for span in spans[:-1]} == {
        *((name, "request") for name in ("create", "setup", "upload", "execute", "cleanup")),
        ("host_tool", "execute"),
    }
    assert {span.attributes["sandbox.id"] for span in spans[:-1]} == {"bq_000001"}
    assert [span.attributes["error.type"] for span in spans if not span.status.is_ok] == ["CodeError"]
    assert "private" not in "".join(span.to_json() for span in spans)
    facts = [(event.name, set(event.attributes)) for span in spans for event in span.events]
    assert ("smolagents_briq.action", {"outcome", "seconds"}) in facts
    assert ("smolagents_briq.tool", {"name", "outcome", "seconds"}) in facts


def test_spans_get_code_and_arguments_when_asked(exporter, unisolated, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    with BriqExecutor(backend=unisolated(secret_env={"KEY": "private"}), host_tools=["host"]) as executor:
        executor.send_tools({"host": Host(str)})
        exporter.clear()
        executor("host('private')")
        tool, action = [event.attributes for span in exporter.get_finished_spans() for event in span.events]
    assert (tool["arguments"], action["code"]) == ('{"x": "***"}', "host('***')")


def test_the_optional_libraries_are_optional():
    stdout, _ = run_script("""
        import sys
        sys.modules.update(dict.fromkeys(["opentelemetry", "numpy", "pandas", "matplotlib", "trio", "sniffio"]))
        from smolagents_briq import BriqExecutor, LocalBackend
        with BriqExecutor(backend=LocalBackend(isolation="none"), rich_values=True) as executor:
            print(executor("final_answer(1)").output)
    """)
    assert stdout == "1\n"


def test_the_briq_backend_imports_nothing_that_windows_lacks():
    stdout, _ = run_script("""
        import sys, smolagents
        from support import fake_briq
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))
        from smolagents_briq import BriqExecutor
        with BriqExecutor(client=fake_briq.Cloud().client()) as executor:
            print(executor("1").output, [name for name in sys.modules if "_guest." in name])
    """)
    assert stdout == "1 []\n"
