foreach(suite collectives transfers gradients failures rendezvous matching recovery rounding clusters
    parts wildcards subgroups stalls paths ordering)
  gpurdma_program(test-group-${suite} ${suite}.c)
endforeach()

gpurdma_test(group-collectives test-group-collectives ARGS results over_the_message_limit ON cpu cuda)
gpurdma_test(group-collectives test-group-collectives ARGS over_the_message_limit ON verbs)
gpurdma_test(group-costs test-group-collectives ARGS many_ranks costs waiting_ranks_give_up_their_core ON cpu)
gpurdma_test(group-over-4-gib test-group-collectives ARGS over_4_gib ON cpu LABELS long)
gpurdma_test(group-transfers test-group-transfers ON cpu cuda)
gpurdma_test(group-transfers test-group-transfers ARGS two_ranks ON verbs)
gpurdma_test(group-gradients test-group-gradients ON cpu cuda)
# An empty file stands in front of libfabric.
set(hidden "${PROJECT_BINARY_DIR}/bin/no-libfabric")
file(WRITE "${hidden}/libfabric.so.1" "")
set(without_libfabric "${PROJECT_SOURCE_DIR}/c-tests/support/with-libraries" ARGS "${hidden}")
gpurdma_test(group-rendezvous ${without_libfabric} $<TARGET_FILE:test-group-rendezvous> ON cpu
  ENVIRONMENT GPURDMA_PROVIDER=auto GPURDMA_NIC=none)
gpurdma_test(group-matching test-group-matching ON cpu cuda)
gpurdma_test(group-matching test-group-matching ARGS cancellations ON verbs)
gpurdma_test(group-rounding test-group-rounding ON cpu)
gpurdma_test(group-rounding test-group-rounding ARGS one_rank three_ranks ON cuda)
set(retries a_failed_reduction_keeps_its_input failed_gradients_can_be_reduced_again a_refusal_on_some_ranks_is_one_on_all)
gpurdma_test(group-recovery test-group-recovery ON cpu)
gpurdma_test(group-recovery test-group-recovery ARGS ${retries} ON cuda TIMEOUT 600)
gpurdma_test(group-recovery test-group-recovery ARGS ${retries} a_loss_is_noticed_whoever_has_left ON verbs LABELS long TIMEOUT 900)
gpurdma_test(group-clusters test-group-clusters ON cpu NEEDS command:ip command:ss ARGS a_name_that_resolves_late
  a_name_that_differs_between_hosts rank_0_on_a_later_node one_host_listens_on_loopback_alone ranks_that_are_cut_off_form_no_group)
gpurdma_test(group-other-user test-group-clusters ARGS another_user_is_turned_away ON cpu NEEDS command:ip command:ss)

gpurdma_test(group-parts test-group-parts ON cpu)
gpurdma_test(group-parts test-group-parts ARGS one_rank two_ranks three_ranks counts_that_differ_write_nothing ON cuda)
gpurdma_test(group-wildcards test-group-wildcards ON cpu)
gpurdma_test(group-wildcards test-group-wildcards ARGS two_ranks ON cuda verbs)
gpurdma_test(group-subgroups test-group-subgroups ON cpu)
gpurdma_test(group-subgroups test-group-subgroups ARGS four_ranks ON cuda)
gpurdma_test(group-stalls test-group-stalls ON cpu)
gpurdma_test(group-ordering test-group-ordering ON cpu)
set(unwritten a_mismatch_leaves_the_output_as_it_was a_refusal_leaves_the_output_and_the_group)
gpurdma_test(group-ordering test-group-ordering ARGS ${unwritten} ON cuda)
set(direct tensors_are_not_staged_and_registered_once freed_memory_is_not_sent_again gradients_are_registered_once)
gpurdma_test(group-paths test-group-paths ARGS ${direct} a_window_needs_no_thread_of_its_owner ON cpu cuda verbs)
gpurdma_test(group-stopped test-group-paths ARGS a_rank_that_wakes_lands_no_late_byte_and_goes_on ON cpu)

set(ranks "${PROJECT_SOURCE_DIR}/scripts/ranks")
gpurdma_program(test-group-wrappers wrappers.cpp)
gpurdma_test(group-wrappers "${ranks}" ARGS 3 $<TARGET_FILE:test-group-wrappers> ON cpu cuda)
gpurdma_program(test-group-histories histories.cpp)
gpurdma_test(group-histories "${ranks}" ARGS 3 $<TARGET_FILE:test-group-histories> ON cpu cuda)
gpurdma_program(test-group-sharding sharding.cpp)
gpurdma_test(group-sharding "${ranks}" ARGS 3 $<TARGET_FILE:test-group-sharding> ON cpu cuda)
if(TARGET weight_sync)
  gpurdma_test(example-weight-sync "${ranks}"
    ARGS 3 $<TARGET_FILE:weight_sync> "${PROJECT_SOURCE_DIR}/examples-c/data/digits.safetensors" ON cpu cuda verbs)
endif()

set(losses killed_rank killed_rank_0 stopped_rank stopped_rank_0 two_killed_at_once killed_with_requests_open)
set(clashes late_rank mismatches closing_right_after_the_last_collective rank_that_left)
gpurdma_test(group-failures test-group-failures ARGS ${losses} ${clashes} stopped_rank_that_wakes faults_while_joining ON cpu)
gpurdma_test(group-hidden-losses test-group-failures
  ARGS no_second_group_without_rank_0 killed_rank_that_has_forked killed_after_rank_0_has_left ON cpu)
gpurdma_test(group-shrinking test-group-failures ARGS mishaps_while_shrinking ON cpu TIMEOUT 600)
# In two parts, since each takes minutes under compute-sanitizer.
gpurdma_test(group-failures test-group-failures ARGS ${losses} ON cuda TIMEOUT 600)
gpurdma_test(group-clashes test-group-failures ARGS ${clashes} ON cuda TIMEOUT 600)
gpurdma_test(group-failures test-group-failures ARGS killed_rank_0 rank_that_left ON verbs)
gpurdma_test(group-all-failures test-group-failures ARGS ${losses} ${clashes} ON verbs LABELS long)
gpurdma_test(group-200-kills test-group-failures ARGS killed_200_times ON cpu LABELS long TIMEOUT 900)

# Ranks 0 and 1 share a host and rxe0, and rank 2 is on rxe1.
gpurdma_test(group-two-hosts test-group-collectives ARGS three_ranks ON verbs
  ENVIRONMENT GPURDMA_PROVIDER=auto TEST_RANKS_PER_HOST=2 TEST_SOFT_ROCE=1 TEST_PROVIDERS=shm+verbs)

gpurdma_test(group-rails test-group-paths ARGS cards_that_do_not_reach_each_other_are_left_out ON verbs
  NEEDS library:libfabric.so.1 ENVIRONMENT GPURDMA_PROVIDER=auto TEST_RANKS_PER_HOST=2)

# over_tcp(NAME SUITE RANKS_PER_HOST CASE...): on make-believe hosts that libfabric connects.
function(over_tcp name suite per_host)
  cmake_parse_arguments(PARSE_ARGV 3 test "" "TIMEOUT" "LABELS")
  gpurdma_test(group-tcp-${name} test-group-${suite} ARGS ${test_UNPARSED_ARGUMENTS} ON cpu NEEDS library:libfabric.so.1
    LABELS ${test_LABELS} TIMEOUT ${test_TIMEOUT}
    ENVIRONMENT GPURDMA_PROVIDER=auto GPURDMA_NIC=none TEST_RANKS_PER_HOST=${per_host})
endfunction()
over_tcp(collectives collectives 2 three_ranks)
over_tcp(uneven-hosts collectives 3 seven_ranks LABELS long)
over_tcp(many-hosts collectives 1 two_ranks eleven_ranks over_the_message_limit)
over_tcp(transfers transfers 1 two_ranks cancellations requests_keep_their_group)
over_tcp(matching matching 1)
over_tcp(rounding rounding 2 three_ranks)
over_tcp(parts parts 2 four_ranks)
over_tcp(wildcards wildcards 1 two_ranks)
over_tcp(subgroups subgroups 2 four_ranks a_shrunk_group_splits_again
  nobody_waits_for_a_rank_that_has_left_one_group)
over_tcp(paths paths 1 ${direct} spare_buckets_go_when_memory_is_short)
over_tcp(descriptors paths 1 a_lack_of_descriptors_is_named)
over_tcp(stopped paths 1 a_rank_that_wakes_lands_no_late_byte_and_goes_on)
over_tcp(64-ranks paths 8 sixty_four_ranks_have_few_connections LABELS long)
over_tcp(recovery recovery 1 a_failed_reduction_keeps_its_input)
over_tcp(failures failures 2 ${losses} closing_right_after_the_last_collective rank_that_left LABELS long)
over_tcp(outage clusters 1 a_link_that_is_down_for_ten_seconds LABELS long)
over_tcp(200-kills failures 1 killed_200_times LABELS long TIMEOUT 900)

# On one GPU, NCCL runs over loopback sockets. With the ranks on hosts of their own and no libfabric, messages go by
# the control channel.
set(nccl GPURDMA_ENGINE=nccl NCCL_SOCKET_IFNAME=lo)
set(only_nccl ${nccl} GPURDMA_PROVIDER=auto GPURDMA_NIC=none TEST_RANKS_PER_HOST=1)
gpurdma_test(group-nccl-collectives test-group-collectives ARGS three_ranks ON cuda ENVIRONMENT ${nccl})
gpurdma_test(group-nccl-ordering test-group-ordering ARGS a_stream_waits_for_a_reduction ${unwritten} ON cuda ENVIRONMENT ${nccl})
gpurdma_test(group-nccl-parts test-group-parts ARGS two_ranks four_ranks counts_that_differ_write_nothing ON cuda ENVIRONMENT ${nccl})
gpurdma_test(group-nccl-subgroups test-group-subgroups ARGS four_ranks ON cuda ENVIRONMENT ${nccl})
gpurdma_test(group-nccl-gradients test-group-gradients ARGS two_ranks ON cuda ENVIRONMENT ${nccl})
gpurdma_test(group-nccl-failures test-group-failures ARGS killed_rank_0 stopped_rank mismatches ON cuda ENVIRONMENT ${nccl})
gpurdma_test(group-nccl-rounding test-group-rounding ARGS two_ranks three_ranks ON cuda ENVIRONMENT ${nccl})
gpurdma_test(group-nccl-recovery test-group-recovery ARGS ${retries} a_slower_rank_gets_its_data ON cuda ENVIRONMENT ${nccl} TIMEOUT 600)
gpurdma_test(group-nccl-histories "${PROJECT_SOURCE_DIR}/c-tests/train/launch" ARGS 3 $<TARGET_FILE:test-group-histories>
  ON cuda ENVIRONMENT LAUNCHER=nccl)
gpurdma_test(group-only-nccl-matching ${without_libfabric} $<TARGET_FILE:test-group-matching> cancellations ON cuda ENVIRONMENT ${only_nccl})
gpurdma_test(group-only-nccl ${without_libfabric} $<TARGET_FILE:test-group-transfers> two_ranks ON cuda ENVIRONMENT ${only_nccl})

set(MPI_CXX_SKIP_MPICXX TRUE)
find_package(MPI QUIET COMPONENTS C)
if(MPI_C_FOUND)
  gpurdma_program(test-group-mpi mpi.c)
  target_link_libraries(test-group-mpi PRIVATE MPI::MPI_C)
  set(open_mpi OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
    OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo)
  gpurdma_test(group-mpi mpirun ARGS -n 8 $<TARGET_FILE:test-group-mpi> ON cpu NEEDS command:mpirun ENVIRONMENT ${open_mpi})
  gpurdma_test(group-mpi-single mpirun ARGS -n 3 $<TARGET_FILE:test-group-mpi> single ON cpu cuda NEEDS command:mpirun ENVIRONMENT ${open_mpi})
else()
  gpurdma_skipped_test(group-mpi mpi "no MPI library was found at build time")
endif()
