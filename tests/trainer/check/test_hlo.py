from trainer.check.hlo import Module

# In the TPU compiler's notation: a loop of three rounds, and a copy whose cycles are unknown.
PROGRAM = """
%body (x: f32[8]) -> f32[8] {
  %x = f32[8] parameter(0)
  ROOT %y = f32[8] copy(%x), backend_config={"window_config":{"estimated_cycles":"100"}}
}
ENTRY %main (a: f32[8]) -> f32[8] {
  %a = f32[8] parameter(0)
  %b = f32[8] copy(%a), backend_config={"window_config":{"estimated_cycles":"7"}}
  %c = f32[8] copy(%b), backend_config={"window_config":{"estimated_cycles":"9223372036854775807"}}
  ROOT %d = f32[8] while(%c), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_cycles_count_once_for_each_round_of_a_loop():
    assert Module(PROGRAM).estimated_cycles() == 307


# In the GPU compiler's: a loop whose first round was peeled off, so that it states no count.
FUSED_LOOP = """
%less (i: s32[]) -> pred[] {
  %i = s32[] parameter(0)
  %bound = s32[] constant(6)
  ROOT %below = pred[] compare(%i, %bound), direction=LT
}
%next (i: s32[]) -> s32[] {
  %i = s32[] parameter(0)
  %two = s32[] constant(2)
  ROOT %sum = s32[] add(%i, %two)
}
%condition (state: (s32[])) -> pred[] {
  %state = (s32[]) parameter(0)
  %counter = s32[] get-tuple-element(%state), index=0
  ROOT %goes_on = pred[] fusion(%counter), kind=kLoop, calls=%less
}
%body (state: (s32[])) -> (s32[]) {
  %state = (s32[]) parameter(0)
  %counter = s32[] get-tuple-element(%state), index=0
  %copied = s32[] copy(%counter), backend_config={"window_config":{"estimated_cycles":"100"}}
  %raised = s32[] fusion(%copied), kind=kLoop, calls=%next
  ROOT %result = (s32[]) tuple(%raised)
}
ENTRY %main (a: (s32[])) -> (s32[]) {
  %a = (s32[]) parameter(0)
  ROOT %b = (s32[]) while(%a), condition=%condition, body=%body
}
"""


def test_a_loops_bound_and_stride_are_found_inside_fusions():
    assert Module(FUSED_LOOP).estimated_cycles() == 300
