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
