"""A run of LangChain's agent."""

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain.messages import AIMessage, AIMessageChunk

from .weather import INSTRUCTIONS, MAX_TURNS, QUESTION, Forecast, get_weather

ROUTES = {
    "chat": {"model_provider": "openai"},
    "responses": {"model_provider": "openai", "use_responses_api": True},
    "responses_with_summary": {"model_provider": "openai", "reasoning": {"summary": "auto"}},
    "messages": {"model_provider": "anthropic"},
}


async def loop(route, model, is_streamed, is_structured):
    agent = create_agent(
        init_chat_model(model, **ROUTES[route]),
        tools=[get_weather],
        system_prompt=INSTRUCTIONS,
        response_format=Forecast if is_structured else None,
    ).with_config(recursion_limit=2 * MAX_TURNS)
    state = {"messages": [{"role": "user", "content": QUESTION}]}
    pieces = []
    if is_streamed:
        async for mode, event in agent.astream(state, stream_mode=["messages", "values"]):
            if mode == "values":
                state = event
            elif isinstance(event[0], AIMessageChunk):
                pieces.append(event[0].text)
    else:
        state = await agent.ainvoke(state)
    replies = [message for message in state["messages"] if isinstance(message, AIMessage)]
    blocks = [block for reply in replies for block in reply.content_blocks]
    reasoning = [block["reasoning"] for block in blocks if "reasoning" in block]
    return state["structured_response"] if is_structured else replies[-1].text, reasoning, pieces
