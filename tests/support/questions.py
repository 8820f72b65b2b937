"""Questions for a real model, whose answers do or do not repeat the question."""

CODE = """def summarize_orders(orders, tax_rate):
    subtotal = sum(order.price * order.quantity for order in orders)
    discount = 0.1 * subtotal if len(orders) > 10 else 0
    shipping = 0 if subtotal > 100 else 7.5
    tax = round((subtotal - discount) * tax_rate, 2)
    heaviest = max(orders, key=lambda order: order.weight)
    return {"total": subtotal - discount + shipping + tax, "heaviest": heaviest.name}
"""
LETTER = """Dear customer, thank you for your order of three oak chairs and one kitchen table. \
The chairs will leave our workshop on Monday morning, but the table needs another coat of oil and \
will follow two days later. Our driver will call you an hour before he arrives. Please keep the \
hallway clear, and tell us within a week if anything was damaged on the way."""
# Each is a question and the start of its answer.
REPEATING = [
    (f"Rename this function to total_of_orders:\n\n{CODE}", "def total_of_orders(orders,"),
    (f"Copy this letter, with client in place of customer:\n\n{LETTER}", "Dear client, thank"),
]
NOVEL = [
    ("Why is the sky blue?", "The"),
    ("Write a story about a lighthouse keeper.", "Once"),
    ("How do I bake bread at home?", "To"),
]
# One of each kind that people ask a chat model.
CHAT = [
    "What is the difference between a virus and a bacterium?",
    "Write a short story about a girl who finds a key on the beach.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "A train covers 150 km in 2 hours and then 90 km in 1 hour. What is its average speed?",
    "I have three days in Lisbon in March. What should I do?",
    "Draft an email that asks my landlord to repair the heating.",
    f"Summarize this letter, and list what the customer has to do:\n\n{LETTER}",
    "Should I rent or buy a home? Give me the arguments on each side.",
]


def continue_answer(server, question, start):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": start}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    response = server.post(
        "/v1/chat/completions", messages=messages, temperature=0, max_tokens=128, **options
    )
    return response["choices"][0]["message"]["content"]
