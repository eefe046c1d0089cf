"""Answers a question from some texts with LangChain: embeds, reranks and chats. It runs in LangChain's environment."""

import json
import sys

from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

url, chat, embedder, reranker, question, *texts = sys.argv[1:]
openai = {"base_url": f"{url}/v1", "api_key": "none"}

# By default LangChain would send the ids of OpenAI's tokenizer in place of text.
embeddings = OpenAIEmbeddings(model=embedder, check_embedding_ctx_length=False, **openai)
near = InMemoryVectorStore.from_texts(texts, embeddings).similarity_search(question, k=2)
ranked = CohereRerank(model=reranker, base_url=url, cohere_api_key="none").compress_documents(near[::-1], question)
reply = ChatOpenAI(model=chat, temperature=0, max_tokens=30, **openai).invoke(f"{ranked[0].page_content}\n\n{question}")

found = {"near": [each.page_content for each in near], "best": ranked[0].page_content, "answer": reply.text}
print(json.dumps(found))
