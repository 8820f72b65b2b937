"""The task that every SDK is given, and its tool."""

from pydantic import BaseModel

INSTRUCTIONS = "You are a forecaster."
QUESTION = "Will it rain in Tromsø or in Lima?"
MAX_TURNS = 2

calls = []


class Forecast(BaseModel):
    wet_cities: list[str]
    needs_umbrella: bool


class WeatherArguments(BaseModel):
    city: str
    days: int


def get_weather(city: str, days: int) -> str:
    """Look up the weather in a city."""
    calls.append({"city": city, "days": days})
    return f"{len(city) * days} mm of rain in {city}"


TOOL = {
    "name": get_weather.__name__,
    "description": get_weather.__doc__,
    "parameters": WeatherArguments.model_json_schema(),
}
