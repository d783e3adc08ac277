/* gpurdma-perf: picks the subcommand and reads the flags. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "perf.h"

perf_options perf = {.milliseconds = 300};

static perf_command *commands;
static const char *device;
static const char *patterns;
static char known_cases[1024];
static bool some_case_ran;

void perf_register(perf_command *command) {
  perf_command **place = &commands;
  while (*place && strcmp((*place)->name, command->name) < 0) place = &(*place)->next;
  command->next = *place;
  *place = command;
}

static bool matches(const char *list, const char *name) {
  for (size_t length; *list; list += length + (list[length] != 0)) {
    char pattern[128];
    length = strcspn(list, ", ");
    snprintf(pattern, sizeof pattern, "%.*s", (int)length, list);
    if (!fnmatch(pattern, name, 0)) return true;
  }
  return false;
}

bool perf_case(const char *name) {
  size_t used = strlen(known_cases);
  if (!matches(known_cases, name)) snprintf(known_cases + used, sizeof known_cases - used, " %s", name);
  if (patterns && !matches(patterns, name)) return false;
  const char *rank = getenv("RANK");
  if (!rank || !atoi(rank)) cli_progress("timing %s ...", name);
  return some_case_ran = true;
}

gpurdma_context *perf_context(void) {
  gpurdma_context *context;
  TRY(gpurdma_context_create(NULL, &context));
  return context;
}

bool perf_is_cuda(gpurdma_context *context) {
  gpurdma_context_info info = {.struct_size = sizeof info};
  TRY(gpurdma_context_query(context, &info));
  return info.device == GPURDMA_DEVICE_CUDA;
}

static void list_commands(FILE *out) {
  fputs("usage: gpurdma-perf COMMAND [FLAG...]\n\n", out);
  for (const perf_command *command = commands; command; command = command->next)
    fprintf(out, "  %-10s %s\n", command->name, command->summary);
  fputs("\ngpurdma-perf COMMAND --help lists the flags.\n", out);
}

static void read_flags(const perf_command *command, char **arguments) {
  static const cli_flag shared[] = {
      {"device", "cpu|cuda", "Where to run (a GPU if there is one)", .text = &device},
      {"case", "NAME,...", "Only these cases; * and ? are wildcards", .text = &patterns},
      {"time", "MS", "Milliseconds to spend on each timing (300)", .number = &perf.milliseconds},
      {"json", NULL, "Print a JSON object a line", .on = &perf.json},
      {0}};
  char usage[512];
  snprintf(usage, sizeof usage, "usage: gpurdma-perf %s [FLAG...]\n%s", command->name, command->summary);
  cli_parse(arguments, (const cli_flag *const[]){shared, command->flags, NULL}, usage);
  if (!device) return;
  if (strcasecmp(device, "cpu") && strcasecmp(device, "cuda") && strcasecmp(device, "auto"))
    cli_exit(2, "--device takes cpu, cuda or auto, not \"%s\"", device);
  setenv("GPURDMA_DEVICE", device, 1);
}

int main(int argc, char **argv) {
  if (argc < 2 || !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h")) {
    list_commands(argc < 2 ? stderr : stdout);
    return argc < 2 ? 2 : 0;
  }
  const perf_command *command = commands;
  while (command && strcmp(command->name, argv[1])) command = command->next;
  if (!command) cli_exit(2, "unknown command \"%s\"; --help lists the commands", argv[1]);
  perf.argv = argv;
  read_flags(command, argv + 2);
  command->run();
  cli_clear_progress();
  bool is_first_rank = !getenv("RANK") || !atoi(getenv("RANK"));
  perf_join();
  if (patterns && !some_case_ran && is_first_rank)
    cli_exit(2, "no case matches \"%s\"; there are:%s", patterns, known_cases);
  return 0;
}
