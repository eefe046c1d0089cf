"""Run in LangChain's environment, with a server's URL: prints what a store finds through each of its clients."""

import json
import sys

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import OllamaEmbeddings
from langchain_openai import OpenAIEmbeddings

url, query, *texts = sys.argv[1:]
clients = [
    OpenAIEmbeddings(model="test", base_url=f"{url}/v1", api_key="none", check_embedding_ctx_length=False),
    OllamaEmbeddings(model="test", base_url=url, validate_model_on_init=True),
]
answers = []
for client in clients:
    (nearest,) = InMemoryVectorStore.from_texts(texts, client).similarity_search(query, k=1)
    answers.append({"nearest": nearest.page_content, "vectors": client.embed_documents(texts)})
print(json.dumps(answers))
