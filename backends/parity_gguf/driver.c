/* Runs a GGUF file on the llama.cpp that this is compiled against. build.py is its only caller.
 *
 *   driver tokenize MODEL                      reads texts, each as its length, a colon and its bytes
 *   driver run MODEL VALUES THREADS FLASH K V  reads batches, each as its length and its token ids
 *
 * A run may end with the key and the value of a whole number that is to replace the file's.
 *
 * Each line of the output begins with a word that says what it holds. The values of tensors go into the file VALUES.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "llama.h"

static FILE *values;

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR || level == GGML_LOG_LEVEL_WARN) fputs(text, stderr);
}

static void write_values(const void *data, size_t size) {
    if (fwrite(data, 1, size, values) != size) fail("the temporary folder is full");
}

/* A view is saved with the gaps between its rows, so its strides are printed too. */
static void save(const char *role, const struct ggml_tensor *node, const char *weight, const struct ggml_tensor *t) {
    size_t size = ggml_nbytes(t);
    void *data = malloc(size);
    ggml_backend_tensor_get(t, data, 0, size);
    printf("%s\t%s\t%s\t%s\t%s\t%ld", role, ggml_op_name(node->op), weight, t->name, ggml_type_name(t->type),
           ftell(values));
    for (int axis = 3; axis >= 0; axis--) printf("\t%lld\t%zu", (long long) t->ne[axis], t->nb[axis]);
    printf("\n");
    write_values(data, size);
    free(data);
}

static const char *weight_of(const struct ggml_tensor *node) {
    for (int n = 0; n < 2 && node->src[n]; n++) {
        const struct ggml_tensor *source = node->src[n];
        if (source->op == GGML_OP_NONE && (strstr(source->name, ".weight") || strstr(source->name, ".bias")))
            return source->name;
    }
    return "";
}

/* This is called before each node and after it. A node may overwrite its input, so that is saved before. */
static bool watch(struct ggml_tensor *node, bool before, void *unused) {
    const char *weight = weight_of(node);
    bool is_product = *weight && (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID);
    bool is_gain_or_bias = *weight && (node->op == GGML_OP_MUL || node->op == GGML_OP_ADD);
    if (before) {
        if (node->op == GGML_OP_NORM || node->op == GGML_OP_RMS_NORM) save("input", node, "", node->src[0]);
        if (is_product) save("input", node, weight, node->src[1]);
        if (is_product && node->op == GGML_OP_MUL_MAT_ID) save("experts", node, weight, node->src[2]);
        return true;
    }
    if (is_product || is_gain_or_bias) save("output", node, weight, node);
    if (!strncmp(node->name, "l_out-", 6) || !strncmp(node->name, "ffn_moe_out-", 12)) save("named", node, "", node);
    return true;
}

static void tokenize(const struct llama_vocab *vocab) {
    printf("ends");
    for (llama_token id = 0; id < llama_vocab_n_tokens(vocab); id++)
        if (llama_vocab_is_eog(vocab, id)) printf("\t%d", id);
    printf("\n");
    for (int length; scanf("%d:", &length) == 1;) {
        char *text = malloc(length + 1);
        int room = 4 * length + 16;
        llama_token *ids = malloc(room * sizeof *ids);
        if (fread(text, 1, length, stdin) != (size_t) length) fail("a text is cut short");
        int count = llama_tokenize(vocab, text, length, ids, room, true, true);
        printf("ids");
        for (int n = 0; n < count; n++) printf("\t%d", ids[n]);
        printf("\n");
        free(text);
        free(ids);
    }
}

static enum ggml_type type_named(const char *name) {
    return !strcmp(name, "f32") ? GGML_TYPE_F32 : !strcmp(name, "f16") ? GGML_TYPE_F16 : GGML_TYPE_Q8_0;
}

/* `batches` holds `total` numbers: the length of each batch, and then its ids. */
static void decode(struct llama_model *model, struct llama_context_params params, const int *batches, int total) {
    struct llama_context *context = llama_init_from_model(model, params);
    if (!context) fail("the context could not be created");
    int vocab = llama_vocab_n_tokens(llama_model_get_vocab(model)), position = 0;
    struct llama_batch batch = llama_batch_init(total, 0, 1);
    for (int at = 0; at < total;) {
        batch.n_tokens = batches[at++];
        for (int n = 0; n < batch.n_tokens; n++) {
            batch.token[n] = batches[at++];
            batch.pos[n] = position++;
            batch.n_seq_id[n] = 1;
            batch.seq_id[n][0] = 0;
            batch.logits[n] = 1;
        }
        if (llama_decode(context, batch)) fail("a batch could not be decoded");
        printf("%s\t%ld\t%d\t%d\n", params.cb_eval ? "watched" : "logits", ftell(values), batch.n_tokens, vocab);
        write_values(llama_get_logits(context), sizeof(float) * batch.n_tokens * vocab);
    }
    llama_batch_free(batch);
    llama_free(context);
}

/* Watching each node keeps ggml from fusing any, so the batches run once as usual and once watched. */
static void run(struct llama_model *model, char **argv) {
    int total = 0, *batches = NULL;
    for (int number; scanf("%d", &number) == 1; batches[total++] = number)
        batches = realloc(batches, (total + 1) * sizeof *batches);
    if (!(values = fopen(argv[3], "wb"))) fail("the file for the values could not be opened");
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = (total / 256 + 1) * 256;
    params.n_threads = params.n_threads_batch = atoi(argv[4]);
    params.flash_attn_type = atoi(argv[5]) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.type_k = type_named(argv[6]);
    params.type_v = type_named(argv[7]);
    for (size_t n = 0; n < ggml_backend_dev_count(); n++) {
        enum ggml_backend_dev_type kind = ggml_backend_dev_type(ggml_backend_dev_get(n));
        if (kind != GGML_BACKEND_DEVICE_TYPE_CPU && kind != GGML_BACKEND_DEVICE_TYPE_ACCEL)
            printf("device\t%s\n", ggml_backend_dev_name(ggml_backend_dev_get(n)));
    }
    decode(model, params, batches, total);
    params.cb_eval = watch;
    decode(model, params, batches, total);
    if (fclose(values)) fail("the temporary folder is full");
}

int main(int argc, char **argv) {
    llama_log_set(log_errors, NULL);
    /* Some builds keep their kernels in plug-ins, beside the libraries or beside the programs. */
    if (!ggml_backend_dev_count()) ggml_backend_load_all_from_path(LIBRARIES);
    if (!ggml_backend_dev_count()) ggml_backend_load_all_from_path(PROGRAMS);
    llama_backend_init();
    struct llama_model_params params = llama_model_default_params();
    params.vocab_only = !strcmp(argv[1], "tokenize");
    struct llama_model_kv_override replaced[2] = {{.tag = LLAMA_KV_OVERRIDE_TYPE_INT}};
    if (argc == 10) {
        snprintf(replaced[0].key, sizeof replaced[0].key, "%s", argv[8]);
        replaced[0].val_i64 = atoi(argv[9]);
        params.kv_overrides = replaced;
    }
    struct llama_model *model = llama_model_load_from_file(argv[2], params);
    if (!model) fail("the file could not be loaded");
    if (params.vocab_only) tokenize(llama_model_get_vocab(model));
    else run(model, argv);
    llama_model_free(model);
    return 0;
}
