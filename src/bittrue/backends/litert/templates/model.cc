// The bytes of the model that its header declares.
extern const unsigned char {{ name }}_data[];
extern const unsigned int {{ name }}_size;

alignas(16) const unsigned char {{ name }}_data[] = {
{{ rows }}
};
const unsigned int {{ name }}_size = {{ size }};
