"""Send each prompt to the cheapest language model that can handle it.

onepass serve vllm-sr/d3-edge
python examples/route_prompt.py "Prove that there are infinitely many primes."
"""

import os
import sys

import httpx

URL = os.environ.get("ONEPASS_URL", "http://127.0.0.1:8899")
KEY = os.environ.get("ONEPASS_API_KEY", "none")
ROUTES = {
    "small": "Greetings, simple facts, short rewrites and translations",
    "code": "Writing, explaining or fixing programs",
    "large": "Mathematics, planning, analysis, and anything with several steps",
}
FALLBACK = "large"  # a needless large model costs money; a wrong small one costs the answer
MIN_PROBABILITY = 0.6


def route(prompt: str) -> str:
    question = {"type": "choice", "instructions": "Which model should answer this prompt?", "criteria": ROUTES}
    try:
        response = httpx.post(
            f"{URL}/v1/systemone",
            headers={"Authorization": f"Bearer {KEY}"},
            json={"state": prompt, "questions": {"route": question}},
        )
        answer = response.raise_for_status().json()["answers"]["route"]
    except httpx.HTTPError as error:
        print(f"not routed: {error}", file=sys.stderr)
        return FALLBACK
    return answer["choice"] if answer["probabilities"][answer["choice"]] >= MIN_PROBABILITY else FALLBACK


if __name__ == "__main__":
    print(route(" ".join(sys.argv[1:]) or sys.stdin.read()))
