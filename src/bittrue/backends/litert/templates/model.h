// A model for tflite-micro. Compile the .cc file of the same name with your firmware.
#ifndef {{ NAME }}_H_
#define {{ NAME }}_H_

#include <math.h>
#include <stdint.h>
#include <string.h>

extern const unsigned char {{ name }}_data[];
extern const unsigned int {{ name }}_size;

// Enough for the reference kernels, and for CMSIS-NN's with their scratch memory.
// ESP-NN's assembly for the ESP32-S3 and P4 asks for more. Align the arena to 16 bytes.
#define {{ NAME }}_ARENA_SIZE {{ arena }}

// For a tflite::MicroMutableOpResolver<{{ NAME }}_OPERATOR_COUNT>.
#define {{ NAME }}_OPERATOR_COUNT {{ operators | length }}
template <typename Resolver>
void {{ name }}_register_operators(Resolver& resolver) {
{% for operator in operators %}
  resolver.Add{{ operator }}();
{% endfor %}
}

// They are numbered as in interpreter.input(i) and interpreter.output(i). The last axis varies
// fastest. Where there is a scale, a value stands for (value - ZERO_POINT) * SCALE.
#define {{ NAME }}_INPUT_COUNT {{ inputs | length }}
#define {{ NAME }}_OUTPUT_COUNT {{ outputs | length }}
{% for end in inputs + outputs %}
{% set END = NAME ~ "_" ~ end.key | upper %}

// {{ end.side | capitalize }} {{ end.index }} is {{ end.label }}.
typedef {{ end.type }} {{ name }}_{{ end.key }}_t;
#define {{ END }}_RANK {{ end.shape | length }}
#define {{ END }}_SHAPE { {{- end.shape | join(", ") -}} }
#define {{ END }}_SIZE {{ end.test.size }}
{% if end.scale %}
#define {{ END }}_SCALE {{ end.scale | literal }}
#define {{ END }}_ZERO_POINT ({{ end.zero_point }})
{% endif %}
{% endfor %}
{% if states %}

// The model has a state. Reset it once. Then load it before each Invoke(), and store it after,
// since the arena reuses the memory of the inputs.
{% for input, output, _ in states %}
#define {{ NAME }}_{{ input.key | upper }}_FROM_OUTPUT {{ output.index }}
{% endfor %}
struct {{ name }}_state {
{% for input, _, _ in states %}
  {{ input.type }} {{ input.key }}[{{ input.test.size }}];
{% endfor %}
};

inline void {{ name }}_reset_state({{ name }}_state& state) {
{% for input, _, start in states %}
{% if start.min() == start.max() %}
  for (auto& value : state.{{ input.key }}) value = {{ start.flat[0] | literal }};
{% else %}
  static const {{ input.type }} {{ input.key }}[] = {
{{ start | rows }}
  };
  memcpy(state.{{ input.key }}, {{ input.key }}, sizeof {{ input.key }});
{% endif %}
{% endfor %}
}

template <typename Interpreter>
void {{ name }}_load_state(Interpreter& interpreter, const {{ name }}_state& state) {
{% for input, _, _ in states %}
  memcpy(interpreter.input({{ input.index }})->data.data, state.{{ input.key }}, sizeof state.{{ input.key }});
{% endfor %}
}

template <typename Interpreter>
void {{ name }}_store_state(Interpreter& interpreter, {{ name }}_state& state) {
{% for input, output, _ in states %}
{% if (input.type, input.scale, input.zero_point) == (output.type, output.scale, output.zero_point) %}
  memcpy(state.{{ input.key }}, interpreter.output({{ output.index }})->data.data, sizeof state.{{ input.key }});
{% else %}
{% set IN, OUT = NAME ~ "_" ~ input.key | upper, NAME ~ "_" ~ output.key | upper %}
  for (int i = 0; i < {{ IN }}_SIZE; i++) {  // the two have other scales
    auto value = static_cast<const {{ output.type }}*>(interpreter.output({{ output.index }})->data.data)[i];
    float real = (value - {{ OUT }}_ZERO_POINT) * {{ OUT }}_SCALE;
    float code = roundf(real / {{ IN }}_SCALE) + {{ IN }}_ZERO_POINT;
    state.{{ input.key }}[i] = static_cast<{{ input.type }}>(fminf(fmaxf(code, {{ input.limits | join("), ") }}));
  }
{% endif %}
{% endfor %}
}
{% endif %}

// A made-up input, and what the reference kernels give for it. Unless they are used, they take no
// flash.
{% for end in inputs + outputs %}
static const {{ end.type }} {{ name }}_test_{{ end.key }}[] = {
{{ end.test | rows }}
};
{% endfor %}

// Whether this board gives just those results. Call it after AllocateTensors().
template <typename Interpreter>
bool {{ name }}_self_test(Interpreter& interpreter) {
{% for end in inputs %}
  memcpy(interpreter.input({{ end.index }})->data.data, {{ name }}_test_{{ end.key }}, sizeof {{ name }}_test_{{ end.key }});
{% endfor %}
  if (interpreter.Invoke() != 0) return false;
{% for end in outputs %}
  if (memcmp(interpreter.output({{ end.index }})->data.data, {{ name }}_test_{{ end.key }}, sizeof {{ name }}_test_{{ end.key }})) return false;
{% endfor %}
  return true;
}

#endif
