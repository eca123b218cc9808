"""Every block, item, tool and tool choice in the SDKs. When one gains a member, its list here fails."""

import json

import pytest
from anthropic.types import beta as anthropic_beta
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types.beta import response_create_params as beta_response_create_params
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params

from braid.api.dialects import builtin_tools
from tests.api.dialects import USER
from tests.api.sdk_types import fields, members, samples, type_names

CHAT = [completion_create_params.CompletionCreateParamsBase]
MESSAGES = [message_create_params.MessageCreateParamsBase, beta_message_create_params.MessageCreateParamsBase]
RESPONSES = [response_create_params.ResponseCreateParamsBase, beta_response_create_params.ResponseCreateParamsBase]


def union(kinds, *path):
    for name in path:
        kinds = list(
            dict.fromkeys(one for kind in kinds if name in fields(kind) for one in members(fields(kind)[name]))
        )
    return kinds


def words(text):
    return set(text.split())


def shown(api, path, body, texts):
    reply = api.send(path, body | {"max_tokens": 1})
    assert reply.status == 200, (body, reply.body)
    assert all(text in api.prompt for text in texts), (body, api.prompt)


def refused(api, path, body, name):
    reply = api.send(path, body)
    assert reply.status == 400, body
    assert name in (message := reply.json["error"]["message"]) and "not supported" in message, (body, message)


def test_chat_messages_and_their_parts(api):
    assert type_names(union(CHAT, "messages", "content")) == words("text image_url input_audio file refusal")
    assert type_names(union(CHAT, "messages", "tool_calls")) == words("function custom")
    roles = set()
    for kind in union(CHAT, "messages"):
        for message, texts in samples(kind):
            roles.add(message["role"])
            shown(api, "/v1/chat/completions", {"messages": [USER, message]}, texts)
    assert roles == words("system developer user assistant tool function")
    for kind in union(CHAT, "messages", "content"):
        for part, texts in samples(kind):
            shown(api, "/v1/chat/completions", {"messages": [USER | {"content": [part]}]}, texts)
            assert "<|user|><|assistant|>" not in api.prompt
    for kind in union(CHAT, "messages", "tool_calls"):
        for made, _ in samples(kind):
            messages = [USER, {"role": "assistant", "tool_calls": [made]}]
            shown(api, "/v1/chat/completions", {"messages": messages}, made[made["type"]].values())


def test_chat_tools_and_choices(api):
    assert type_names(union(CHAT, "tools")) == words("function custom")
    assert type_names(union(CHAT, "tool_choice")) == words("function custom allowed_tools")
    for kind in union(CHAT, "tools"):
        [(tool, texts)] = samples(kind)
        named = {"type": tool["type"], tool["type"]: {"name": tool[tool["type"]]["name"]}}
        for choice in (named, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}):
            shown(api, "/v1/chat/completions", {"messages": [USER], "tools": [tool], "tool_choice": choice}, texts)
            assert api.request.sampling.grammar


def test_anthropic_s_blocks(api):
    blocks = union(MESSAGES, "messages", "content")
    assert type_names(blocks) == words("""
        text image document search_result thinking redacted_thinking tool_use tool_result server_tool_use
        web_search_tool_result web_fetch_tool_result advisor_tool_result code_execution_tool_result
        bash_code_execution_tool_result text_editor_code_execution_tool_result tool_search_tool_result mcp_tool_use
        mcp_tool_result container_upload compaction tool_addition tool_removal mcp_tool_listing fallback
    """)
    for kind in blocks:
        for block, texts in samples(kind):
            for role in ("user", "assistant"):
                shown(api, "/v1/messages", {"messages": [USER, {"role": role, "content": [block]}, USER]}, texts)

    in_results = union([kind for kind in blocks if type_names([kind]) == {"tool_result"}], "content")
    assert type_names(in_results) == words("text image search_result document tool_reference browser_state")
    for kind in in_results:
        for block, texts in samples(kind):
            result = {"type": "tool_result", "tool_use_id": "c", "content": [block]}
            shown(api, "/v1/messages", {"messages": [USER | {"content": [result]}]}, texts)
            assert "<|observation|><|assistant|>" not in api.prompt


def test_anthropic_s_tools_choices_and_kinds_of_thinking(api):
    served = words("custom bash text_editor memory computer wait browser_toolset computer_toolset")
    not_needed = words("tool_search_tool_bm25 tool_search_tool_regex")
    hosted = words("code_execution web_search web_fetch advisor mcp_toolset")
    tools = union(MESSAGES, "tools")
    assert {name.rstrip("_0123456789").removesuffix("_bm") for name in type_names(tools)} == {
        name.removesuffix("_bm25") for name in served | not_needed | hosted
    }
    for kind in tools:
        for tool, texts in samples(kind, 2):
            body = {"messages": [USER], "tools": [tool]}
            if tool["type"].startswith(tuple(hosted)):
                refused(api, "/v1/messages", body, tool["type"])
            elif tool["type"].startswith(tuple(not_needed)):
                shown(api, "/v1/messages", body | {"tools": [tool, {"name": "late", "defer_loading": True}]}, ["late"])
            else:
                name = tool.get("name", "__screenshot")
                shown(api, "/v1/messages", body | {"tool_choice": {"type": "any"}}, [*texts, f'{name}"'])

    assert type_names(union(MESSAGES, "tool_choice")) == words("auto any tool none")
    assert type_names(union(MESSAGES, "thinking")) == words("enabled disabled adaptive between_tools")
    for name in ("tool_choice", "thinking"):
        for kind in union(MESSAGES, name):
            [(value, _)] = samples(kind)
            shown(api, "/v1/messages", {"messages": [USER], "tools": [{"name": "word0x"}], name: value}, [])
            assert (api.request.sampling.thinking is None) == (value["type"] == "disabled")


@pytest.mark.parametrize("toolset", builtin_tools.TOOLSETS)
def test_a_toolset_has_the_members_and_arguments_of_the_sdk(toolset):
    ours = builtin_tools.TOOLSETS[toolset]
    assert ours.keys() == fields(getattr(anthropic_beta, f"Beta{toolset.title()}ToolsetConfigsParam")).keys()
    for name, schema in ours.items():
        theirs = getattr(
            anthropic_beta, f"Beta{toolset.title()}{name.title().replace('_', '')}Input"
        ).model_json_schema()
        assert schema["properties"].keys() == theirs["properties"].keys()
        assert set(schema["required"]) == set(theirs.get("required", ()))


def test_the_input_items_of_responses(api):
    items = union(RESPONSES, "input")
    assert type_names(items) == words("""
        message reasoning function_call function_call_output custom_tool_call custom_tool_call_output shell_call
        shell_call_output local_shell_call local_shell_call_output apply_patch_call apply_patch_call_output
        computer_call computer_call_output tool_search_call tool_search_output additional_tools configuration_update
        video_metadata_call video_metadata_call_output video_read_call video_read_call_output agent_message compaction
        compaction_trigger item_reference reasoning_deadline current_time_reminder clock_call clock_call_output
        file_search_call web_search_call image_generation_call code_interpreter_call mcp_list_tools mcp_call
        mcp_approval_request mcp_approval_response program program_output multi_agent_call multi_agent_call_output
    """)
    for kind in items:
        for item, texts in samples(kind):
            body = {"input": [USER, item, USER]}
            if item["type"] == "item_reference":
                refused(api, "/v1/responses", body, "item_reference")
            elif item["type"] == "reasoning":  # Its content stands in for its summary.
                shown(api, "/v1/responses", body, texts[-1:])
            else:  # A format is enforced, not shown.
                shown(api, "/v1/responses", body, [] if "format" in item.get("text", ()) else texts)

    parts = union(items, "content") + union([kind for kind in items if "output" in fields(kind)], "output")
    assert type_names(parts) == words("""
        input_text output_text refusal reasoning_text input_image input_file input_audio input_video_reference
        encrypted_content computer_screenshot
    """)
    for kind in parts:
        for part, texts in samples(kind, 1):
            shown(api, "/v1/responses", {"input": [USER | {"content": [part]}]}, texts)
            assert "<|user|><|assistant|>" not in api.prompt


def test_the_tools_and_choices_of_responses(api):
    served = words("function custom namespace shell local_shell apply_patch computer computer_use_preview")
    on_the_client = words("tool_search video_read")
    left_out = words("""
        web_search web_search_2025_08_26 web_search_preview web_search_preview_2025_03_11 image_generation
        programmatic_tool_calling
    """)
    hosted = words("file_search code_interpreter mcp clock")
    tools = union(RESPONSES, "tools")
    assert type_names(tools) == served | on_the_client | left_out | hosted
    offered = {}
    for kind in tools:
        for tool, texts in samples(kind, 2):
            tool |= {"execution": "client"} if tool["type"] in on_the_client else {}
            body = {"input": "Go", "tools": [tool]}
            if tool["type"] in hosted:
                refused(api, "/v1/responses", body, tool["type"])
            elif tool["type"] in left_out:
                assert api.send("/v1/responses", body).json["tools"] == []
            else:
                shown(api, "/v1/responses", body | {"tool_choice": "required"}, texts)
                offered[tool["type"]] = tool

    choices = union(RESPONSES, "tool_choice")
    assert type_names(choices) == words("""
        allowed_tools function custom shell apply_patch computer computer_use computer_use_preview mcp file_search
        web_search_preview web_search_preview_2025_03_11 image_generation code_interpreter programmatic_tool_calling
    """)
    for kind in choices:
        for choice, _ in samples(kind, 9):
            tool = offered.get(choice["type"].replace("computer_use", "computer", choice["type"] == "computer_use"))
            if choice["type"] == "allowed_tools":
                tool = offered["function"]
                choice["tools"] = [{"type": "function", "name": tool["name"]}]
            body = {"input": "Go", "tools": [tool] if tool else [], "tool_choice": choice}
            if tool:
                shown(api, "/v1/responses", body, [])
                assert choice.get("mode") == "auto" or api.request.sampling.grammar, json.dumps(choice)
            else:
                refused(api, "/v1/responses", body, choice["type"])
